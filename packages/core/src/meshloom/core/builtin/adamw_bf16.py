"""AdamW that keeps its two moments in bf16."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from meshloom.core import api

_GOLDEN = 40503
"""2**16 over the golden ratio: its multiples spread evenly over the 16 bits that are dropped."""


def dithered(values: Tensor, step: Tensor) -> Tensor:
    """Round fp32 `values` to what bf16 holds, in place, without bias over the steps.

    Rounded to the nearest, a second moment that decays by 0.1% a step would never move. The
    offset depends on the step alone, so it is the same on every layout and after a resume.
    """
    offset = (step.long() * _GOLDEN % (1 << 16)).int()
    return values.view(torch.int32).add_(offset).bitwise_and_(-(1 << 16)).view(torch.float32)


class HalfStateAdamW(torch.optim.Optimizer):
    """Runs torch's own update on one parameter at a time, with its moments widened to fp32."""

    def __init__(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float
    ) -> None:
        super().__init__(
            groups,
            {"beta1": betas[0], "beta2": betas[1], "eps": eps, "state_dtype": torch.bfloat16},
        )

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with torch.no_grad():
            for group in self.param_groups:
                settings = {
                    key: group[key] for key in ("lr", "weight_decay", "beta1", "beta2", "eps")
                }
                for parameter, part in zip(group["params"], group["parts"], strict=True):
                    if parameter.grad is not None:
                        self._update(parameter, part, settings)

    def _update(self, parameter: Any, part: api.ParamShard, settings: dict[str, Any]) -> None:
        state, names = self.state[parameter], ("exp_avg", "exp_avg_sq")
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            state |= {name: torch.zeros_like(parameter, dtype=torch.bfloat16) for name in names}
        first, second = wide = [part.local(state[name]).float() for name in names]
        tensors = [part.local(parameter)], [part.local(parameter.grad)], [first], [second]
        adamw(*tensors, [], [state["step"]], fused=True, amsgrad=False, maximize=False, **settings)
        for name, values in zip(names, wide, strict=True):
            part.local(state[name]).copy_(dithered(values, state["step"]))
