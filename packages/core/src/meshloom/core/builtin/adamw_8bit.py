"""AdamW with 8-bit moments (Dettmers et al., 2022), through bitsandbytes' kernel.

bitsandbytes' and torchao's own optimizers cut a rank's flat shard into blocks, so their rounding
follows the layout. Here blocks start anew in each row, and no layout may cut one.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from bitsandbytes import functional
from torch import Tensor
from torch.nn.functional import pad

from meshloom.core import api

BLOCK = 256
"""The values that share a scale. bitsandbytes' kernel fixes it."""
_VALUES_PER_CALL = 1 << 25
_CODES = "exp_avg_codes", "exp_avg_sq_codes"
_SCALES = "exp_avg_scales", "exp_avg_sq_scales"
_ZERO_CODES = 127, 0


@dataclass(frozen=True)
class Settings:
    """The numbers of one update. `step` counts from 1."""

    lr: float
    betas: tuple[float, float]
    eps: float
    step: int


@functools.cache
def _levels(device: torch.device) -> tuple[Tensor, Tensor]:
    """The 256 rising values that a code stands for: from -1 to 1, and from 0 to 1."""
    create: Any = functional.create_dynamic_map
    return create(signed=True).to(device), create(signed=False).to(device)


def reference_update(
    weights: Tensor, gradient: Tensor, codes: list[Tensor], scales: list[Tensor], settings: Settings
) -> tuple[Tensor, ...]:
    """Update the weights, codes and scales in place, and return them.

    All are [blocks, BLOCK], but the scales are [blocks, 1]. There are two of the codes and of the
    scales, for the two moments.
    """
    moments = []
    news = gradient, gradient.square()
    state = zip(codes, scales, _levels(weights.device), settings.betas, news, strict=True)
    for code, scale, levels, beta, new in state:
        moment = levels.index_select(0, code.flatten().int()).view_as(code).mul_(scale)
        moments.append(moment.lerp_(new, 1 - beta))
        scale.copy_(moment.abs().amax(dim=1, keepdim=True))
        scaled = moment / scale.clamp_min(torch.finfo(scale.dtype).tiny)
        code.copy_(torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True))
    first, second = (1 - beta**settings.step for beta in settings.betas)
    root = moments[1].div_(second).sqrt_().add_(settings.eps)
    return weights.addcdiv_(moments[0], root, value=-settings.lr / first), *codes, *scales


def library_update(
    weights: Tensor, gradient: Tensor, codes: list[Tensor], scales: list[Tensor], settings: Settings
) -> tuple[Tensor, ...]:
    """The same in one kernel."""
    kernel: Any = functional.optimizer_update_8bit_blockwise
    numbers = *settings.betas, 0.0, 0.0, settings.eps, settings.step, settings.lr  # 0: AdEMAMix's
    tables = *_levels(weights.device), *(scale.view(-1) for scale in scales)
    kernel("adam", gradient, weights, *codes, *numbers, *tables)
    return weights, *codes, *scales


def _on_device(weights: Tensor, *others: Any) -> tuple[Tensor, ...] | None:
    """On a CPU the library fuses nothing, and does not always round to the nearest code."""
    return None if weights.is_cpu else library_update(weights, *others)


def trial(weights: Tensor, *_: Any) -> Iterator[tuple[Any, ...]]:
    """The betas are exact in fp32, or the kernel's rounding of them would change codes."""
    generator, shape, device = torch.Generator().manual_seed(0), (64, BLOCK), weights.device
    gradient = torch.randn(shape, generator=generator).to(device)
    codes = torch.randint(256, (2, *shape), generator=generator, dtype=torch.uint8).to(device)
    scales = (torch.rand(2, shape[0], 1, generator=generator) + 1).to(device)
    settings = Settings(1e-3, (0.75, 0.875), 1e-2, 3)
    yield torch.zeros_like(gradient), gradient, list(codes), list(scales), settings


class EightBitAdamW(torch.optim.AdamW):
    """The optimizer. Vectors, and matrices narrower than a block, get torch's own in fp32."""

    def __init__(self, groups: list[dict[str, Any]], **adamw: Any) -> None:
        super().__init__(groups, fused=True, **adamw)
        self._kernel = api.verified("8-bit AdamW", _on_device, reference_update, trial)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with torch.no_grad():
            for group in self.param_groups:
                for parameter, part in zip(group["params"], group["parts"], strict=True):
                    is_wide = parameter.dim() > 1 and parameter.shape[-1] >= BLOCK
                    if is_wide and parameter.grad is not None:
                        self._update(parameter, part, group)
                        parameter.grad = None  # so that AdamW passes it over
        super().step()

    def _update(self, parameter: Any, part: api.ParamShard, group: dict[str, Any]) -> None:
        state, weights = self.state[parameter], part.local(parameter)
        width, blocks = weights.shape[-1], math.ceil(weights.shape[-1] / BLOCK)
        if not state:
            state["step"] = torch.tensor(0)
            state |= {name: torch.zeros_like(parameter, dtype=torch.uint8) for name in _CODES}
            state |= {name: weights.new_zeros(*weights.shape[:-1], blocks) for name in _SCALES}
        state["step"] = state["step"].cpu() + 1  # the host needs its value
        settings = Settings(group["lr"], group["betas"], group["eps"], int(state["step"]))
        if group["weight_decay"]:  # the kernel would decay after the update, unlike torch
            weights.mul_(1 - group["lr"] * group["weight_decay"])
        held = weights, part.local(parameter.grad).contiguous(), *(state[name] for name in _CODES)
        tables = [part.local(tensor).view(-1, width) for tensor in held]
        tables += [state[name].view(-1, blocks) for name in _SCALES]
        rows = max(_VALUES_PER_CALL // width, 1)
        for start in range(0, len(tables[0]), rows):
            self._update_rows([table[start : start + rows] for table in tables], settings)

    def _update_rows(self, tables: list[Tensor], settings: Settings) -> None:
        """A row that ends within a block is filled with zeros, in a copy."""
        *held, first_scales, second_scales = tables
        width, whole = held[0].shape[1], held
        if missing := -width % BLOCK:
            fillers = zip(held, (0, 0, *_ZERO_CODES), strict=True)
            whole = [pad(table, (0, missing), value=filler) for table, filler in fillers]
        weights, gradient, *codes = (table.view(-1, BLOCK) for table in whole)
        scales = [first_scales.view(-1, 1), second_scales.view(-1, 1)]
        self._kernel(weights, gradient, codes, scales, settings)
        for index in (0, 2, 3) if missing else ():
            held[index].copy_(whole[index][:, :width])
