"""Tensor parallelism, always with sequence parallelism.

Between blocks each rank holds a slice of the tokens. Attention and the MLP gather the tokens,
run on the rank's slice of their weights, and scatter the sum. DTensor moves the activations;
the weights are plain slices, so transforms need no parallel variant of their layers.

Everything that a rank computes is then a partial contribution, which gives one rule: the
gradient of every parameter that is not split is summed over the tensor-parallel ranks.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from meshloom.core.api import Anatomy

_TOKENS = [Shard(1)]


def gather_tokens(mesh: DeviceMesh, hidden: Tensor) -> Tensor:
    whole = DTensor.from_local(hidden, mesh, _TOKENS).redistribute(mesh, [Replicate()])
    return whole.to_local(grad_placements=[Partial()])


def scatter_sum(mesh: DeviceMesh, hidden: Tensor) -> Tensor:
    return DTensor.from_local(hidden, mesh, [Partial()]).redistribute(mesh, _TOKENS).to_local()


def own_tokens(mesh: DeviceMesh, hidden: Tensor) -> Tensor:
    return hidden.chunk(mesh.size(), dim=1)[mesh.get_local_rank()]


def _sum(mesh: DeviceMesh, hidden: Tensor) -> Tensor:
    total = DTensor.from_local(hidden, mesh, [Partial()]).redistribute(mesh, [Replicate()])
    return total.to_local(grad_placements=[Partial()])


def split_block(block: nn.Module, anatomy: Anatomy, mesh: DeviceMesh) -> None:
    """Add the communication to a block whose parameters are already slices."""
    split, regions = anatomy.splits, {anatomy.attention, anatomy.mlp, *anatomy.regions}
    for name, region in block.named_modules():
        if not name or name not in regions:
            continue
        is_split = any(key in split for key, _ in region.named_parameters(name))
        region.register_forward_pre_hook(on_hidden(partial(gather_tokens, mesh)), with_kwargs=True)
        region.register_forward_hook(
            _on_output(partial(scatter_sum if is_split else own_tokens, mesh))
        )
    if anatomy.token_inputs:
        block.register_forward_pre_hook(partial(_own_inputs, mesh, 1 + anatomy.token_inputs))
    for name, layer in block.named_modules():
        has_bias = isinstance(getattr(layer, "bias", None), Tensor)
        if has_bias and f"{name}.weight" in split and f"{name}.bias" not in split:
            layer.register_forward_hook(partial(_share_bias, mesh.size()))
    for _, holder, attribute in widths_in(block, anatomy):
        setattr(holder, attribute, getattr(holder, attribute) // mesh.size())


def widths_in(block: nn.Module, anatomy: Anatomy) -> Iterator[tuple[str, Any, str]]:
    """Yield each of `anatomy.widths` that the block has, with its holder and its name there."""
    for path in anatomy.widths:
        *owners, attribute = path.split(".")
        holder = reduce(lambda outer, name: getattr(outer, name, None), owners, cast(Any, block))
        if hasattr(holder, attribute):
            yield path, holder, attribute


def split_embedding(embedding: nn.Module, held: range, mesh: DeviceMesh) -> None:
    """Wrap an embedding with the rows `held`, so that it embeds the whole vocabulary."""
    lookup = embedding.forward
    if isinstance(padding := getattr(embedding, "padding_idx", None), int):
        embedding.padding_idx = padding - held.start if padding in held else None  # type: ignore[assignment]

    def forward(ids: Tensor) -> Tensor:
        foreign = (ids < held.start) | (ids >= held.stop)
        rows = lookup((ids - held.start).masked_fill(foreign, 0))
        return _sum(mesh, rows.masked_fill(foreign.unsqueeze(-1), 0))

    embedding.forward = forward


def gather_after(norm: nn.Module, mesh: DeviceMesh) -> None:
    """Gather the module's output over the tokens, for a head that is split by vocabulary."""
    norm.register_forward_hook(_on_output(partial(gather_tokens, mesh)))


def on_hidden(change: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    """A forward pre-hook that changes the hidden state: the module's first tensor argument."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        name = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        return args, {**kwargs, name: change(kwargs[name])}

    return hook


def _on_output(change: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    return hook


def _own_inputs(mesh: DeviceMesh, stop: int, block: nn.Module, args: Any) -> tuple[Any, ...]:
    return args[0], *(own_tokens(mesh, one) for one in args[1:stop]), *args[stop:]


def _share_bias(ranks: int, layer: Any, args: Any, output: Tensor) -> Tensor:
    # Every rank added the whole bias to its partial sum; leave each its share.
    shared: Tensor = output - (layer.bias * (1 - 1 / ranks)).to(output.dtype)
    return shared
