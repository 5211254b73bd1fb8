"""Functions that tests run on each rank, through `run_ranks`."""

import datetime
import logging
import time
from pathlib import Path

from meshloom.conformance import memory
from meshloom.core import distributed
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.saver import Saver
from meshloom.core.distributed.context import join
from meshloom.core.model.local import local_part
from meshloom.core.setup import model_loading as building
from meshloom.core.setup.auto import resolve
from meshloom.core.setup.run_setup import design
from meshloom.core.training.build import open_session
from meshloom.core.utils.console import log
from meshloom.core.workflows import launch as ranks
from meshloom.core.workflows import train as training


def allocator_peak(seat, recipe):
    """Train, and return the most bytes that torch's CPU allocator had handed out."""

    hardware, plan = ranks.find_hardware(recipe, seat.local_ranks), design(recipe, seat.world_size)
    data = ranks.prepare_data(plan, seat)
    plan = resolve(plan, hardware, recipe.train.steps, data.longest)

    def steps(job):
        model = building.empty_model(plan, seat.rank, job.device)
        model.load(building.choose_weights(plan, None)[0])
        stepper = building.make_stepper(plan, model, hardware.accelerator)
        for _ in range(recipe.train.steps):
            stepper.step(data.train.read(0, 0, recipe.train.batch_size), 1e-3)

    with join(seat, hardware.accelerator, 120) as job:
        return memory.allocator_peak(lambda: steps(job))


def load_and_save(seat, recipe, other):
    """Resume, and at once save what was loaded into the run folder `other`."""

    hardware, plan = ranks.find_hardware(recipe, seat.local_ranks), design(recipe, seat.world_size)
    data = ranks.prepare_data(plan, seat)
    with join(seat, hardware.accelerator, 120) as job:
        session = open_session(plan, data, hardware, job, RunFolder(Path(recipe.output)))
        storage = RunFolder(other).checkpoints(None)
        session.saver, session.saved_step = Saver(storage, None, seat.rank, seat.world_size), 0
        session.save()
        session.saver.wait()


def values_held(seat, recipe):
    """The number of parameter values in its memory, as torch counts them."""

    with join(seat, ranks.find_hardware(recipe, seat.local_ranks).accelerator, 120) as job:
        model = building.empty_model(design(recipe, seat.world_size), seat.rank, job.device)
        return sum(local_part(p).numel() for stage in model.stages for p in stage.parameters())


def train_each_its_own(seat, recipes):
    """Train as hosts do whose files differ."""
    training._train(seat, recipes[seat.rank])


def shows_notes(seat):
    """Dropped rows are among the notes."""
    return log.hasHandlers() and log.isEnabledFor(logging.INFO)


def train_after_a_slow_download(seat, recipe, seconds):
    """Only the last rank has to download. Ordinary collectives give up within that time."""
    choose = building.choose_weights

    def slowly(*arguments):
        time.sleep(seconds * (seat.rank == seat.world_size - 1))
        return choose(*arguments)

    building.choose_weights = slowly
    distributed.context.patience_of = lambda timeout: datetime.timedelta(seconds=timeout + 1)
    return training._train(seat, recipe).step
