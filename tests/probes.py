"""Ways to look inside a run, which ranks can import."""

from contextlib import contextmanager
from pathlib import Path

import torch

from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.builtin.cpu import Cpu
from meshloom.core.distributed.context import init_distributed
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.distributed.parallel_dims import ParallelDims
from meshloom.core.model.local import local_tensor
from meshloom.core.setup import model_loading
from meshloom.core.setup.auto import find_hardware, resolve
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.training.train_module import TrainModule
from meshloom.core.workflows import launch, train as training


class Bomb:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def train_compiled_by(rank_info, recipe, backend):
    with torch.compiler.set_stance(force_backend=backend):
        return training._train(rank_info, recipe).folder


@contextmanager
def built(rank_info, recipe):
    """Yield this rank's train module, and the first step's examples."""
    hardware, setup = (
        find_hardware(recipe, rank_info.local_world_size),
        set_up_run(recipe, rank_info.world_size),
    )
    with init_distributed(rank_info, hardware.accelerator, 120) as ranks:
        data = launch.agreed_data(setup, ranks)
        setup = resolve(setup, hardware, recipe.train.steps, data.longest)
        model = model_loading.empty_model(setup, rank_info.rank, ranks.device)
        model.load(model_loading.choose_weights(setup, None)[0])
        train_module = TrainModule(model, setup.recipe, hardware.accelerator)
        yield train_module, data.train.read(0, 0, recipe.train.batch_size)


def attention_runs_per_block_call(rank_info, recipe):
    with built(rank_info, recipe) as (train_module, examples):
        outer, inner = [], []
        for stage in train_module.model.stages:
            for block in stage.blocks.values():
                block.register_forward_pre_hook(lambda *_: outer.append(None))
                block.self_attn.register_forward_pre_hook(lambda *_: inner.append(None))
        train_module.train_batch(examples, 0.1)
        return len(inner) / len(outer)


def group_timeouts(rank_info, recipe):
    with built(rank_info, recipe) as (train_module, _):
        meshes = train_module.model.meshes
        groups = meshes.pp.get_group(), meshes.pipeline_ends
        backends = [group._get_backend(torch.device("cpu")) for group in groups]
        return [backend.options._timeout.total_seconds() for backend in backends]


def step_with_a_damaged_replica(rank_info, recipe):
    with built(rank_info, recipe) as (train_module, examples):
        local_tensor(train_module.model.params[-1].parameter).mul_(1 + rank_info.rank)
        train_module.train_batch(examples, 0.1)


def attend_with_sinks(rank_info, examples, states, sinks):
    """This rank's part of the output, and the sinks' gradient."""
    with init_distributed(rank_info, Cpu(), 120) as ranks:
        meshes = Meshes(ParallelDims(cp=rank_info.world_size), rank_info.rank, "cpu")
        batch, sinks = PackedBatch(examples, meshes, ranks.device), sinks.clone().requires_grad_()
        output = batch.attend(*states[:, :, :, batch.held], None, 0.0, softcap=2.0, sinks=sinks)
        return output.tolist(), torch.autograd.grad(output.square().sum(), sinks)[0].tolist()
