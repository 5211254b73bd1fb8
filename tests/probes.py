"""Ways to look inside a run, which ranks can import."""

from contextlib import contextmanager
from pathlib import Path

import torch

from meshloom.core.distributed.context import join
from meshloom.core.model.local import local_part
from meshloom.core.setup import model_loading as building
from meshloom.core.setup.auto import resolve
from meshloom.core.setup.run_setup import design
from meshloom.core.workflows import launch as ranks
from meshloom.core.workflows import train as training


class Bomb:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def train_compiled_by(seat, recipe, backend):
    with torch.compiler.set_stance(force_backend=backend):
        return training._train(seat, recipe).folder


@contextmanager
def built(seat, recipe):
    """Yield this rank's stepper, and the first step's examples."""
    hardware, plan = ranks.find_hardware(recipe, seat.local_ranks), design(recipe, seat.world_size)
    with join(seat, hardware.accelerator, 120) as job:
        data = ranks.agreed_data(plan, job)
        plan = resolve(plan, hardware, recipe.train.steps, data.longest)
        model = building.empty_model(plan, seat.rank, job.device)
        model.load(building.choose_weights(plan, None)[0])
        stepper = building.make_stepper(plan, model, hardware.accelerator)
        yield stepper, data.train.read(0, 0, recipe.train.batch_size)


def attention_runs_per_block_call(seat, recipe):
    with built(seat, recipe) as (stepper, examples):
        outer, inner = [], []
        for stage in stepper.forward.model.stages:
            for block in stage.blocks.values():
                block.register_forward_pre_hook(lambda *_: outer.append(None))
                block.self_attn.register_forward_pre_hook(lambda *_: inner.append(None))
        stepper.step(examples, 0.1)
        return len(inner) / len(outer)


def group_timeouts(seat, recipe):
    with built(seat, recipe) as (stepper, _):
        meshes = stepper.forward.model.meshes
        groups = meshes.pp.get_group(), meshes.pipeline_ends
        backends = [group._get_backend(torch.device("cpu")) for group in groups]
        return [backend.options._timeout.total_seconds() for backend in backends]


def step_with_a_damaged_replica(seat, recipe):
    with built(seat, recipe) as (stepper, examples):
        local_part(stepper.forward.model.shards[-1].parameter).mul_(1 + seat.rank)
        stepper.step(examples, 0.1)
