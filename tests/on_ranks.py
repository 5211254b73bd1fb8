"""Functions that tests run on each rank, through `run_ranks`."""

import dataclasses
import datetime
import logging
import os
import signal
import time
from pathlib import Path

import torch

from meshloom.conformance import memory
from meshloom.core import distributed
from meshloom.core.batching import slices
from meshloom.core.checkpoint import ownership
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.saver import Saver
from meshloom.core.distributed import host_reduce, watchdog
from meshloom.core.distributed.context import init_distributed
from meshloom.core.distributed.rank_info import choose_accelerator
from meshloom.core.model.local import local_tensor
from meshloom.core.setup import model_loading
from meshloom.core.setup.auto import find_hardware, resolve
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.training.build import build_trainer
from meshloom.core.training.train_module import TrainModule
from meshloom.core.training.trainer import Trainer
from meshloom.core.utils.console import log
from meshloom.core.workflows import launch, train as training


def allocator_peak(rank_info, recipe):
    """Train, and return the most bytes that torch's CPU allocator had handed out."""

    hardware, setup = (
        find_hardware(recipe, rank_info.local_world_size),
        set_up_run(recipe, rank_info.world_size),
    )
    data = launch.prepare_data(setup, rank_info)
    setup = resolve(setup, hardware, recipe.train.steps, data.longest)

    def steps(ranks):
        model = model_loading.empty_model(setup, rank_info.rank, ranks.device)
        model.load(model_loading.choose_weights(setup, None)[0])
        train_module = TrainModule(model, setup.recipe, hardware.accelerator)
        for _ in range(recipe.train.steps):
            train_module.train_batch(data.train.read(0, 0, recipe.train.batch_size), 1e-3)

    with init_distributed(rank_info, hardware.accelerator, 120) as ranks:
        return memory.allocator_peak(lambda: steps(ranks))


def load_and_save(rank_info, recipe, other):
    """Resume, and at once save what was loaded into the run folder `other`."""

    hardware, setup = (
        find_hardware(recipe, rank_info.local_world_size),
        set_up_run(recipe, rank_info.world_size),
    )
    data = launch.prepare_data(setup, rank_info)
    with init_distributed(rank_info, hardware.accelerator, 120) as ranks:
        session = build_trainer(setup, data, hardware, ranks, RunFolder(Path(recipe.output)))
        storage = RunFolder(other).checkpoints(None)
        session.saver, session.saved_step = (
            Saver(storage, None, rank_info.rank, rank_info.world_size, torch.device("cpu")),
            0,
        )
        session.save()
        session.saver.wait()


def values_held(rank_info, recipe):
    """The number of parameter values in its memory, as torch counts them."""

    with init_distributed(
        rank_info, find_hardware(recipe, rank_info.local_world_size).accelerator, 120
    ) as ranks:
        model = model_loading.empty_model(
            set_up_run(recipe, rank_info.world_size), rank_info.rank, ranks.device
        )
        return sum(local_tensor(p).numel() for stage in model.stages for p in stage.parameters())


def train_each_its_own(rank_info, recipes):
    """Train as hosts do whose files differ."""
    training._train(rank_info, recipes[rank_info.rank])


def shows_notes(rank_info):
    """Dropped rows are among the notes."""
    return log.hasHandlers() and log.isEnabledFor(logging.INFO)


def train_after_a_slow_download(rank_info, recipe, seconds):
    """Only the last rank has to download. Ordinary collectives give up within that time."""
    choose = model_loading.choose_weights

    def slowly(*arguments):
        time.sleep(seconds * (rank_info.rank == rank_info.world_size - 1))
        return choose(*arguments)

    model_loading.choose_weights = slowly
    distributed.context.collective_timeout = lambda timeout: datetime.timedelta(seconds=timeout + 1)
    return training._train(rank_info, recipe).step


def train_as_a_host_of_its_own(rank_info, recipe):
    """Each rank takes itself for a host, and has a run folder that the others do not see."""
    ownership._SECONDS_TO_APPEAR = 1
    host = dataclasses.replace(rank_info, local_rank=0, local_world_size=1)
    training._train(host, recipe.with_values({"output": f"{recipe.output}-{rank_info.rank}"}))


def freeze_a_host(rank_info, port, frozen, is_elastic):
    """Meet as the hosts of a job do. One then stops, and closes no connection."""
    watchdog.SILENT_SECONDS = 2
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "a"}
    watchdog.torchrun._PARENT = os.getppid()
    host = dataclasses.replace(
        rank_info,
        local_rank=0,
        local_world_size=1,
        store_file=None,
        world_sizes=(1, 2) * is_elastic,
    )
    with init_distributed(
        host, choose_accelerator("cpu", 1)[1], 1000 if is_elastic else 8
    ) as ranks:
        ranks.all_gather(None)
        if ranks.rank == frozen:
            os.kill(os.getpid(), signal.SIGSTOP)
        ranks.all_gather(None)


def train_in_slices(rank_info, recipe, ranks_per_slice):
    """Train as if there were many ranks. Return the examples in each step here, and its rows."""
    slices.RANKS_PER_SLICE, host_reduce.MOST_RANKS_IN_A_RING = ranks_per_slice, 1
    lengths, rows, train_batch, record = [], [], TrainModule.train_batch, Trainer._record

    def counted(self, examples, *others):
        lengths.append(len(examples))
        return train_batch(self, examples, *others)

    def heard(self, event, line, origins=()):
        rows.extend([list(origins)] if event == "on_step" else [])
        return record(self, event, line, origins)

    TrainModule.train_batch, Trainer._record = counted, heard
    training._train(rank_info, recipe)
    return lengths, rows[0]
