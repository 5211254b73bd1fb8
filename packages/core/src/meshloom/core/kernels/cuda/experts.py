"""The experts' grouped products on a GPU.

torch's `grouped_mm` is one kernel only in bf16 on Hopper and on Blackwell's data-centre cards.
Elsewhere it reads the groups on the host and loops over them, so there the products are our own.
"""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from meshloom.core import api
from meshloom.core.kernels.cuda.launch import launch, power_of_two, tiles
from meshloom.core.kernels.cuda.pointwise import takes

_MOST_GROUPS_IN_TORCH = 1023


def _suits_torch(groups: api.Groups, *tensors: Tensor) -> bool:
    """Its rows must start at multiples of 16 bytes."""
    fits = all(x.dtype == torch.bfloat16 and len(x) and x.shape[-1] % 8 == 0 for x in tensors)
    return fits and len(groups.ends) <= _MOST_GROUPS_IN_TORCH


def product_in_torch(rows: Tensor, weights: Tensor, groups: api.Groups) -> Tensor | None:
    is_dense = weights.is_contiguous() or weights.mT.is_contiguous()
    if not (is_dense and _suits_torch(groups, rows, weights)):
        return None
    return grouped_mm(rows.contiguous(), weights, offs=groups.ends)


def weight_gradient_in_torch(upstream: Tensor, rows: Tensor, groups: api.Groups) -> Tensor | None:
    if not _suits_torch(groups, upstream, rows):
        return None
    return grouped_mm(upstream.contiguous().T, rows.contiguous(), offs=groups.ends)


def _tile(like: Tensor) -> dict[str, int]:
    """Within 64 KiB of shared memory, which is all that some cards have."""
    side = 128 if like.dtype.itemsize == 2 else 64
    return {"ROWS": side, "COLUMNS": side, "DEPTH": 32, "num_warps": side // 16, "num_stages": 3}


def product(rows: Tensor, weights: Tensor, groups: api.Groups) -> Tensor | None:
    if not takes(rows):
        return None
    (experts, inputs, outputs), tile = weights.shape, _tile(rows)
    launch(
        "experts.product",
        ((len(rows) // tile["ROWS"] + min(experts, len(rows))) * tiles(outputs, tile["COLUMNS"]),),
        rows.contiguous(),
        weights,
        result := rows.new_empty(len(rows), outputs),
        groups.ends,
        *weights.stride(),
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK_EXPERTS=power_of_two(experts),
        **tile,
    )
    return result


def weight_gradient(upstream: Tensor, rows: Tensor, groups: api.Groups) -> Tensor | None:
    if not (takes(rows) and len(rows)):
        return None
    experts, outputs, inputs, tile = len(groups.ends), upstream.shape[1], rows.shape[1], _tile(rows)
    launch(
        "experts.weight_gradient",
        (tiles(inputs, tile["COLUMNS"]), tiles(outputs, tile["ROWS"]), experts),
        upstream.contiguous(),
        rows.contiguous(),
        result := rows.new_empty(experts, outputs, inputs),
        groups.ends,
        INPUTS=inputs,
        OUTPUTS=outputs,
        **tile,
    )
    return result
