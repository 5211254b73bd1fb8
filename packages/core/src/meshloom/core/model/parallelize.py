"""Turn a `ModelSpec` into one rank's part of the model. This file fixes the order of the steps."""

import copy
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshloom.core import api
from meshloom.core.distributed import expert_parallel, fsdp, placement, tensor_parallel
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.distributed.pipeline_stages import StagePlan
from meshloom.core.kernels.fusion import fuse
from meshloom.core.kernels.table import REFERENCES, DeviceKernels
from meshloom.core.model.activation_offload import offload_activations
from meshloom.core.model.local import LocalModel, LocalParam, local_tensor
from meshloom.core.model.parameters import (
    ParamInfo,
    assign,
    on_stage,
    param_infos,
    stored_buffers,
    submodule,
)
from meshloom.core.model.stage import Stage
from meshloom.core.utils.torch_private import replace_forward

DTYPES = {"fp32": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@dataclass(frozen=True)
class BuildOptions:
    """The settings that decide how a rank builds its stages."""

    device: torch.device
    compute_dtype: torch.dtype
    compile: bool = False
    own_dropout: bool = False
    recompute_tower: bool = False
    kernels: DeviceKernels | None = None
    """The device's kernels. Without them, nothing is fused."""
    offload_activations: bool = False


def assemble(
    spec: api.ModelSpec, plans: Sequence[StagePlan], meshes: Meshes, options: BuildOptions
) -> LocalModel:
    """Return this rank's stages, with memory for their parameters but no values yet."""
    stages = parallelize(spec, plans, meshes, options)
    return materialise(spec, stages, meshes, options)


def parallelize(
    spec: api.ModelSpec, plans: Sequence[StagePlan], meshes: Meshes, options: BuildOptions
) -> list[Stage]:
    """Cut the model into stages, then fuse, compile and shard them, all on the meta device."""
    weights = param_infos(spec)
    stages = []
    for index in meshes.layout.stages_of(meshes.coords.pp):
        model = copy.deepcopy(spec.module)
        _slice_parameters(model, weights, meshes, options.compute_dtype)
        hidden_dtype = _hidden_dtype(model, spec, meshes, options)
        stage = Stage(
            model, spec, plans[index], meshes.tp, hidden_dtype, options.kernels or REFERENCES
        )
        if options.kernels and not stage.plan.splits_backward:
            for position, block in stage.blocks.items():
                is_selective = plans[index].blocks[position] == "selective"
                fuse(block, spec, options.kernels, recompute_norms=not is_selective)
        _add_model_parallelism(stage, meshes)
        _compile_and_recompute(stage, options.compile)
        if options.offload_activations:
            offload_activations(stage.blocks.values(), options.device)
        for block in stage.tower_blocks if options.recompute_tower else ():
            _recompute(block)
        if meshes.fsdp:
            parts = stage.blocks.values(), stage.experts, stage.tower_units
            fsdp.shard(stage, *parts, meshes, options.compute_dtype)
        stage.connect()
        stages.append(stage)
    return stages


def _slice_parameters(
    model: nn.Module, weights: Sequence[ParamInfo], meshes: Meshes, frozen_dtype: torch.dtype
) -> None:
    for weight in weights:
        shape = placement.model_parallel(weight.held, meshes.layout, meshes.coords).local_shape
        dtype = torch.uint8 if weight.codec else torch.float32 if weight.is_own else frozen_dtype
        values = torch.empty(shape, dtype=dtype, device="meta")
        held = values if weight.rule.buffer else nn.Parameter(values, weight.trainable)
        assign(model, weight.names, held)


def _hidden_dtype(
    model: nn.Module, spec: api.ModelSpec, meshes: Meshes, options: BuildOptions
) -> torch.dtype:
    """The residual stream has the dtype in which the embedding computes."""
    embedding = model.get_submodule(spec.family.anatomy.embedding)
    return options.compute_dtype if meshes.fsdp else next(embedding.parameters()).dtype


def _add_model_parallelism(stage: Stage, meshes: Meshes) -> None:
    anatomy = stage.family.anatomy
    if meshes.ep and anatomy.experts:
        for module in stage.experts:
            expert_parallel.distribute(module, anatomy.experts, meshes.ep)
    if not meshes.tp:
        return
    for module in stage.modules():
        if isinstance(module, api.TensorParallelModule):
            module.set_tp_group(meshes.tp.get_group())
    for block in stage.blocks.values():
        tensor_parallel.split_block(block, anatomy, meshes.tp)
    if stage.plan.first:
        held = placement.even_part(stage.dims.vocabulary, meshes.layout.tp, meshes.coords.tp)
        tensor_parallel.split_embedding(
            stage.model.get_submodule(anatomy.embedding), held, meshes.tp
        )
    if stage.plan.last:
        tensor_parallel.gather_after(stage.model.get_submodule(anatomy.norm), meshes.tp)


def _compile_and_recompute(stage: Stage, compile_blocks: bool) -> None:
    # Replacing `forward`, and not wrapping the module, keeps the parameters' names.
    for index, block in stage.blocks.items():
        kind = stage.plan.blocks[index]
        if kind == "selective":
            _recompute(submodule(block, stage.family.anatomy.mlp) or block)
        if compile_blocks:
            _compile(block)
        if kind == "full":
            _recompute(block)


def _compile(block: nn.Module) -> None:
    """Compile the training pass. An evaluation is too short to repay a compilation of its own."""
    # Not `dynamic=True`: with every size symbolic, compiling takes many minutes. By default only
    # the number of tokens becomes so, when it first changes.
    plain, compiled = block.forward, torch.compile(block.forward)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return (compiled if torch.is_grad_enabled() else plain)(*args, **kwargs)

    block.forward = forward


def _recompute(module: nn.Module) -> None:
    replace_forward(module, partial(checkpoint, module.forward, use_reentrant=False))


def materialise(
    spec: api.ModelSpec, stages: list[Stage], meshes: Meshes, options: BuildOptions
) -> LocalModel:
    """Give the stages memory, and compute their buffers."""
    home = torch.device("cpu") if meshes.layout.cpu_offload else options.device
    weights = param_infos(spec)
    shards = []
    for stage in stages:
        stage.to_empty(device=home)
        _rebuild_buffers(stage, options.device)
        for weight in weights:
            if names := [n for n in weight.names if on_stage(n, stage.family.anatomy, stage.plan)]:
                shards.append(_shard(stage, weight, names, meshes))
    return LocalModel(
        spec, meshes, stages, shards, options.device, options.compute_dtype, options.own_dropout
    )


def _rebuild_buffers(stage: Stage, device: torch.device) -> None:
    to_load = stored_buffers(stage.model, stage.family.anatomy)
    rebuilt = {**stage.family.buffers(stage.model), **to_load}
    if lacking := [name for name, _ in stage.model.named_buffers() if name not in rebuilt]:
        raise api.UserError(
            f"The model family {type(stage.family).__name__} does not compute the buffers "
            f"{api.listing(lacking)}, which would hold garbage. Return them from its buffers()."
        )
    for name, values in rebuilt.items():
        assign(stage.model, [name], values.to(device))


def _shard(stage: Stage, weight: ParamInfo, names: list[str], meshes: Meshes) -> LocalParam:
    parameter = operator.attrgetter(names[0])(stage.model)
    if not meshes.fsdp:  # `to_empty` unties plain parameters
        assign(stage.model, names, parameter)
    where = placement.place(weight.held, meshes.layout, meshes.coords)
    assert local_tensor(parameter).numel() == where.count, f"{weight.name} is sharded unexpectedly"
    on_both_ends = len(names) < len(weight.names)
    copies = placement.copies(weight.rule, meshes.layout) * (2 if on_both_ends else 1)
    return LocalParam(weight, parameter, where, copies, on_both_ends)
