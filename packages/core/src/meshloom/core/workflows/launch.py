"""Run a piece of work on the ranks that `--nproc` or torchrun asks for."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from meshloom.core import api
from meshloom.core.distributed import launcher as local
from meshloom.core.distributed.context import Job
from meshloom.core.distributed.rank_info import Seat, choose_accelerator
from meshloom.core.model import sources
from meshloom.core.recipe import registry
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup.auto import Hardware
from meshloom.core.setup.run_setup import Design, check_data, design
from meshloom.core.utils.console import log

T = TypeVar("T")


def on_ranks(
    nproc: int,
    recipe: Recipe,
    work: Callable[..., T],
    *arguments: Any,
    config: api.Config | None = None,
    on_signal: Callable[[int], None] = lambda number: None,
) -> T:
    """Call `work(seat, recipe, *arguments)` here, or on `nproc` new ranks. Return the first's.

    `config` is as for `design`, and `on_signal` as for `run_ranks`.
    """
    seat = Seat.from_environment()
    if nproc < 1:
        raise api.UserError(f"nproc is {nproc}, and should be at least 1.")
    if nproc == 1:
        return work(seat, recipe, *arguments)
    if seat.world_size > 1:
        raise api.UserError("torchrun has already started the ranks: leave out --nproc.")
    local.warm_up([*_plugin_modules(recipe), work.__module__])
    choose_accelerator(recipe.train.accelerator, nproc)
    with only_the_first_speaks(Seat(rank=-1)):
        design(recipe, nproc, config)  # a layout that cannot work is refused before ranks start
    return local.run_ranks(nproc, work, recipe, *arguments, on_signal=on_signal)[0]


def _plugin_modules(recipe: Recipe) -> list[str]:
    """Those of the recipe's own family and devices. Any other plugin may even be broken."""
    model, device = recipe.model, recipe.train.accelerator
    family = model.family or sources.family_name(model, sources.open_model(str(model.source)))
    plugins = [
        *(one for one in registry.ACCELERATORS.installed() if device in ("auto", one.name)),
        *(one for one in registry.MODELS.installed() if one.name == family),
    ]
    return [plugin.entry_point.module for plugin in plugins]


@contextmanager
def only_the_first_speaks(seat: Seat) -> Iterator[None]:
    """All ranks know the same things, so the others print errors alone."""
    level = log.level
    log.setLevel(level if seat.rank == 0 else logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def find_hardware(recipe: Recipe, local_ranks: int) -> Hardware:
    return Hardware(*choose_accelerator(recipe.train.accelerator, local_ranks), local_ranks)


def agreed_data(plan: Design, job: Job) -> api.PreparedData:
    """Prepare the data within the job, so that a host that lacks it stops the others."""
    with job.unhurried():
        data = prepare_data(plan, job.seat)
        found = job.gather(data.train.fingerprint)
    if others := [str(rank) for rank, one in enumerate(found) if one != found[0]]:
        raise api.UserError(
            f"The training data on rank {api.listing(others)} is not that on rank 0. "
            "Give every host the same files and the same recipe."
        )
    return data


def prepare_data(plan: Design, seat: Seat) -> api.PreparedData:
    context = plan.recipe.data_context(show_progress=seat.rank == 0)
    data = plan.recipe.data.build(dataclasses.replace(context, images=plan.image_tokens))
    for note in data.notes:
        log.info("%s", note)
    check_data(plan, data)
    return data
