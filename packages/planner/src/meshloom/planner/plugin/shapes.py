"""From the trainer's description of a model to the `ModelShape` that the cost model prices."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from meshloom.core import api
from meshloom.planner.cost.model_shape import (
    GELU_TERMS,
    AttentionShape,
    BlockShape,
    LinearShape,
    MixerShape,
    ModelShape,
)
from meshloom.planner.lora_keys import SPELLINGS

_WRITTEN_OUT = ("NewGELUActivation", "FastGELUActivation")
_OWN_GATE_TERMS = 6
"""What experts keep that have no module for their activation, as those that clamp and scale it."""


def shape_of(model: api.ModelDescription) -> ModelShape:
    """The shape has exactly the model's parameters: what no matrix explains, it counts apart."""
    size = model.dimensions
    found = [x.heads for block in model.blocks for x in block.sublayers if x.kind == "attention"]
    windows = [heads.span for heads in found if heads and heads.span]
    # Layers that differ only in their window stay one run of blocks, with a share of the windows.
    window = max(windows, default=0), len(windows) / max(1, len(found))
    blocks = {x: _block(x, window, not model.learned_positions) for x in set(model.blocks)}
    runs = itertools.groupby(blocks[block] for block in model.blocks)
    shape = ModelShape(
        model.name,
        size.hidden,
        size.vocabulary,
        tuple(replace(block, count=len(list(run))) for block, run in runs),
        heads=size.heads,
        kv_heads=size.kv_heads,
        final_norm=model.final_parameters,
        tied=model.tied,
        capped_logits=not model.linear_head,
        vision=_tower(model.tower) if model.tower else None,
        idle=model.idle_parameters,
        lacks=tuple(model.lacks.items()),
        tp_sizes=model.tp_sizes,
    )
    return replace(shape, stem=model.parameters - shape.parameters)


def _block(block: api.BlockDescription, window: tuple[int, float], rotary: bool) -> BlockShape:
    attention = mixer = None
    mlp, others, fusable = list[LinearShape](), list[LinearShape](), set[str]()
    for part in block.sublayers:
        linears, heads = tuple(_linears(part)), part.heads
        if part.kind == "attention" and heads and not attention:
            attention = _attention(part, heads, block.hidden)
            attention = replace(attention, rotary=rotary, window=window[0], windowed=window[1])
        elif part.kind in ("delta_net", "state_space", "convolution") and not mixer:
            sizes = (heads.count, heads.key_size, heads.value_size, heads.span) if heads else ()
            mixer = MixerShape(part.kind, linears, part.channels, *sizes)
        else:
            (mlp if part.kind == "mlp" else others).extend(linears)
        fusable |= {part.kind} if part.is_fused else set()
    fusable |= {"norms"} if block.fuses_norms else set()
    fusable |= {"experts"} if block.fuses_experts else set()
    experts = max((x.experts for part in block.sublayers for x in part.matrices), default=0)
    inner = sum(x.inputs for x in mlp if x.split == "inputs")
    gated = sum(x.outputs for x in mlp if x.split == "outputs") >= 2 * inner
    wide = (x.inputs // block.hidden for x in others if x.split != "inputs")
    shape = BlockShape(
        "moe" if experts else "dense",
        1,
        block.hidden,
        attention,
        tuple(mlp),
        gated,
        block.layer_norm,
        mixer=mixer,
        others=tuple(others),
        other_norms=sum(part.norm_parameters for part in block.sublayers if part.kind == "other"),
        experts=experts,
        chosen=block.chosen,
        norms=block.norms,
        streams=max((1, *wide)),
        terms=_terms(block, gated),
        fusable=frozenset(fusable),
        recomputes_mlp=block.recomputes_mlp,
    )
    return replace(shape, other_parameters=block.parameters - shape.parameters)


def _terms(block: api.BlockDescription, gated: bool) -> int:
    activations = {part.activation for part in block.sublayers if part.kind == "mlp"} - {""}
    if not gated:
        return 1 if activations.isdisjoint(_WRITTEN_OUT) else GELU_TERMS
    return _OWN_GATE_TERMS if block.chosen and not (activations or block.fuses_experts) else 3


def _attention(part: api.Sublayer, heads: api.Heads, hidden: int) -> AttentionShape:
    linears = tuple(_linears(part))
    sizes = heads.count, heads.kv_count, heads.key_size, heads.value_size
    shape = AttentionShape(*sizes, linears, part.norm_parameters)
    if any(x.inputs != hidden for x in linears[:-1]):
        return replace(shape, latent=True)
    return replace(shape, gated=sum(x.outputs for x in linears[:-1]) >= sum(shape.widths))


def _linears(part: api.Sublayer) -> Iterator[LinearShape]:
    """Matrices under the names by which the cost model knows them, and so joined ones apart."""
    whole = not any(matrix.is_split for matrix in part.matrices)
    for matrix in part.matrices:
        linear = LinearShape(
            matrix.name,
            matrix.inputs,
            matrix.outputs,
            "inputs" if matrix.role == "output" else "outputs",
            matrix.bias,
            routed=bool(matrix.experts),
            whole=not matrix.is_split,
            adapted=matrix.is_adapted,
        )
        if matrix.role == "router":
            linear = replace(linear, name="gate", split="none")
        elif matrix.role == "input" and not (whole or matrix.is_split):
            linear = replace(linear, split="none")
        names = SPELLINGS.get(linear.name, (linear.name,))
        shares = [1] * len(names)
        if part.heads and len(names) == 3:
            shares = [part.heads.count, part.heads.kv_count, part.heads.kv_count]
        for name, share in zip(names, shares, strict=True):
            yield replace(linear, name=name, outputs=linear.outputs * share // sum(shares))


def _tower(blocks: Sequence[api.BlockDescription]) -> BlockShape:
    """Its blocks are priced as the first, with one product for queries, keys and values."""
    block = _block(blocks[0], (0, 0.0), rotary=False)
    mlp = tuple(replace(x, whole=False) for x in block.mlp)
    if attention := block.attention:
        *first, last = (replace(x, whole=False) for x in attention.linears)
        joined = [replace(x, name="qkv", outputs=sum(x.outputs for x in first)) for x in first[:1]]
        attention = replace(attention, linears=(*joined, last), window=0)
    terms = block.terms if block.gated else GELU_TERMS
    return replace(
        block,
        kind="vision",
        count=len(blocks),
        attention=attention,
        mlp=mlp,
        terms=terms,
        recomputes_mlp=True,
    )
