"""The load-balancing loss of a mixture of experts.

It is computed for each example and each layer alone, as in DeepSeek's sequence-wise loss. One
over a whole batch would change with the micro-batch size, and one over all layers with the
pipeline. An example counts as much as it has labels, like its cross-entropy.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import logsigmoid

from meshloom.core.api import Dimensions
from meshloom.core.batching.micro_batch import PackedBatch

Route = tuple[Tensor, Tensor]
"""A router's logits [tokens, experts] and its choices [tokens, k]."""


def balance_loss(route: Route, batch: PackedBatch, dims: Dimensions) -> tuple[Tensor, Tensor]:
    """This rank's part of one layer's loss sum, and how many tokens each expert got.

    For one example the loss is experts * sum(share of the choices * mean probability).
    It is 1 when the load is even.
    """
    logits, chosen = route
    if (positions := batch.position_of_token) is not None:
        logits, chosen = logits[positions], chosen[positions]
    rows = batch.row_of_token
    counts = torch.zeros(len(batch.row_sizes), dims.experts, device=logits.device)
    cells = (rows.unsqueeze(1) * dims.experts + chosen).flatten()
    counts.view(-1).index_add_(0, cells, counts.new_ones(len(cells)))
    load = (counts * batch.row_is_real.unsqueeze(1)).sum(0)
    if batch.meshes.cp:
        dist.all_reduce(counts, group=batch.meshes.cp.get_group())
    factor = dims.experts * batch.row_labels / (batch.row_sizes**2 * chosen.shape[1])
    scores = logsigmoid(logits.float()) if dims.sigmoid_router else logits.float()
    loss = (scores.softmax(-1) * (counts * factor.unsqueeze(1))[rows]).sum()
    # Every tensor rank routes the same tokens.
    return loss / batch.meshes.layout.tp, load / batch.meshes.layout.tp
