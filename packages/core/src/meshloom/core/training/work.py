"""The arithmetic that training needs: matrix products and attention, without any recomputation."""

import math
from dataclasses import dataclass
from typing import Self

from meshloom.core.model.parameters import blocks_of
from meshloom.core.setup.run_setup import RunSetup
from meshloom.core.training.train_module import StepResult


@dataclass(frozen=True)
class FlopCounter:
    """Floating-point operations, forward and backward. A vision tower's are left out."""

    per_token: float
    per_label: float
    per_routed_token: float
    """For each expert that a token is sent to, in one layer."""
    per_pair: float
    """For each token that another attends to, as if there were no sliding window."""

    @classmethod
    def of(cls, setup: RunSetup) -> Self:
        anatomy, size = setup.spec.family.anatomy, setup.dims
        token = label = routed = 0.0
        routed_layers = set()
        for weight in (weight for weight in setup.weights if len(weight.rule.shape) > 1):
            # Two for the output, two for the input's gradient, and two for the weight's own.
            count = math.prod(weight.rule.shape) * (6 if weight.trainable else 4)
            if any(name.startswith(f"{anatomy.head}.") for name in weight.names):
                label += count
            elif weight.rule.of_experts:
                routed += count / size.experts
                routed_layers.add(weight.name.removeprefix(f"{anatomy.blocks}.").partition(".")[0])
            elif weight.name.startswith(f"{anatomy.blocks}."):
                token += count
        pair = 12 * size.hidden * len(blocks_of(setup.spec))
        return cls(token, label, routed / (len(routed_layers) or 1), pair)

    def of_step(self, result: StepResult, tokens: int) -> float:
        """A shared prefix counts once."""
        totals = result.totals
        routed = sum(map(sum, totals.expert_load)) * totals.computed_tokens / tokens
        linear = self.per_token * totals.computed_tokens + self.per_routed_token * routed
        return linear + self.per_label * result.label_tokens + self.per_pair * totals.pairs

    def at_least(self, tokens: float) -> float:
        """For so many tokens, from what is known before they are routed or labelled."""
        return self.per_token * tokens
