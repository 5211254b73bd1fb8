"""A transform that puts a Function into every block, so that a real run depends on it."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from meshloom.conformance.trials import Trial
from meshloom.core import api

if TYPE_CHECKING:
    from torch import Tensor

TOLERANCE = 1e-4


class AutogradProbe(api.Transform):
    """For the conformance checks: scales each MLP's output by a number that a Function gives."""

    function: str
    """An entry of the autograd database."""
    from_torch: bool = False
    """Whether the name is one of torch's own database."""
    reference: bool = False
    """Use the entry's reference in the Function's place."""

    def build(self, spec: api.ModelSpec) -> None:
        anatomy = spec.family.anatomy
        for block in spec.module.get_submodule(anatomy.blocks).children():
            block.get_submodule(anatomy.mlp).register_forward_hook(self._scale)

    def _entry(self) -> api.AutogradFunction:
        from meshloom.conformance.autograd import torch_db

        if self.from_torch:
            return torch_db.entry(self.function)
        plugin = api.workbench().load_plugin("autograd_functions", self.function)
        found: api.AutogradFunction = plugin()
        return found

    def _scale(self, module: Any, arguments: Any, hidden: Tensor) -> Tensor:
        import torch

        from meshloom.conformance.autograd.sampling import Problem, Sampler, on_host, reference_of

        entry = self._entry()
        sample = next(iter(entry.samples(Sampler(hidden.device, hidden.dtype))))
        problem = Problem(entry, {0: sample})
        # The model moves the sample only a little, so that it stays in the Function's domain.
        features = hidden.flatten(0, -2).mean(0).tanh() / 16
        inputs = []
        for offset, x in enumerate(problem.inputs()):  # each its own, or swapped gradients pass
            chosen = (torch.arange(x.numel(), device=x.device) + offset) % len(features)
            inputs.append(x.detach() + features[chosen].view(x.shape))
        if self.reference:
            problem, inputs = reference_of(entry, [sample]), list(map(on_host, inputs))
        return hidden * (1 + problem.loss(problem(*inputs)).sin().to(hidden) / 2)


def trial_pair(function: str, *, from_torch: bool = False) -> tuple[Trial, Trial]:
    """A run with the Function and one with its reference, under FSDP and full recompute."""

    def trial(reference: bool) -> Trial:
        probe = {"function": function, "from_torch": from_torch, "reference": reference}
        transforms = json.dumps([{"type": "autograd_probe", **probe}])
        return Trial((f"transforms={transforms}", "train.recompute=full"), ranks=2)

    return trial(False), trial(True)
