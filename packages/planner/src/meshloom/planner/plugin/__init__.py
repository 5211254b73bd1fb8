"""The planner inside meshloom: the `plan` command, and the planner that the trainer asks."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from meshloom import planner
from meshloom.core import api
from meshloom.planner.errors import PlanError

if TYPE_CHECKING:
    import typer

    from meshloom.planner.cost.cluster import Cluster
    from meshloom.planner.cost.job import Precision
    from meshloom.planner.cost.model_shape import ModelShape
    from meshloom.planner.recipes import SearchRequest


class PlanCommand(api.Command):
    """Say what fits, rank layouts, and balance pipelines."""

    user_errors: ClassVar[tuple[type[Exception], ...]] = (PlanError,)

    def build(self) -> typer.Typer:
        from meshloom.planner.cli import build_app

        return build_app(_read)


class Search(api.Planner):
    """The cost model and the layout search."""

    def build(self) -> api.Planning:
        return _PlannerAdapter()


class _PlannerAdapter:
    def choose(self, workload: api.Workload, machine: api.Machine) -> api.Forecast:
        with _as_user_error():
            cluster = _cluster(machine)
            job, pins = _request(workload, cluster.usual_precision)
            return _forecast(planner.Plan.of(planner.search(job, cluster, pins, top=1).best[0]))

    def predict(self, workload: api.Workload, machine: api.Machine) -> api.Forecast:
        from meshloom.planner.recipes import layout_of

        with _as_user_error():
            cluster = _cluster(machine)
            job, pins = _request(workload, cluster.usual_precision)
            layout = layout_of(workload.recipe.sizes.model_dump() | pins, cluster.devices)
            return _forecast(planner.Plan.of(planner.estimate(job, layout, cluster)))

    def read(self, path: Path, workload: api.Workload) -> api.Forecast:
        with _as_user_error():
            plan, model = planner.Plan.read(path), _shape(workload.model, workload.config)
        made_for, counts = plan.made_for, _counts(model, workload.config)
        if made_for.layers != len(model.layers) or made_for.parameters not in counts:
            raise api.UserError(
                f"The plan {path} is for a model of {made_for.layers} layers and "
                f"{made_for.parameters:,} parameters; this one has {len(model.layers)} and "
                f"{model.parameters:,}. Plan again, or set parallel=auto."
            )
        return _forecast(plan)


def _read(arguments: Sequence[str], usual: Precision, read_data: bool) -> SearchRequest:
    words = list(arguments)
    if words and (folder := _model_folder(words[0])):
        words[0] = f"model.source={json.dumps(str(folder))}"
    elif words and re.fullmatch(r"[\w-]+/[\w.-]+", words[0]) and not _is_recipe(words[0]):
        raise api.UserError(
            f"{words[0]} is neither a recipe nor a folder with a config.json. For a model on the "
            f"Hub, write model.source={words[0]}."
        )
    recipe = api.load_recipe(words, needs_data=False)
    return _request(api.Workload.of(recipe, read_data=read_data), usual)


def _is_recipe(word: str) -> bool:
    return word.endswith((".yaml", ".yml", ".json")) or os.path.exists(word)  # noqa: PTH110


def _model_folder(word: str) -> Path | None:
    """A model's folder, or its `config.json`, may stand in a recipe's place."""
    folder = Path(word).parent if Path(word).name == "config.json" else Path(word)
    # Unlike Path.is_file, isfile answers for an override that is too long to be a file name.
    return folder.absolute() if os.path.isfile(folder / "config.json") else None  # noqa: PTH113


def _request(workload: api.Workload, usual: Precision) -> SearchRequest:
    from meshloom.planner.cost.job import Rollouts, with_rollouts
    from meshloom.planner.recipes import SearchRequest, request_of

    recipe, objective = workload.recipe, workload.recipe.objective
    keys = {
        "train": recipe.train.model_dump(),
        "transforms": [x.model_dump(mode="json") for x in recipe.active_transforms],
        "parallel": recipe.sizes.model_dump(exclude_unset=True),
    }
    job, pins = request_of(keys, _shape(workload.model, workload.config), usual)
    frozen = recipe.model.freezes_encoder
    job = replace(
        job,
        seq_len=workload.mean_length,
        longest=workload.longest,
        label_share=workload.label_share,
        # A frozen tower may well be idle. One that is trained gets images, also if none was read.
        image_patches=workload.image_patches or (1 if frozen else job.image_patches),
        frozen_tower=frozen,
        tower_shards=recipe.sizes.vision.dp_shard,
        steps=workload.steps,
        optimizer_states=recipe.optimizer.state_tensors,
        optimizer_block=recipe.optimizer.state_block,
        logits_per_slice=workload.logits_per_slice,
        pairs=objective.pairs,
        feedback=objective.target == "feedback",
        reference=objective.needs_reference,
        teacher=_shape(workload.teacher_model, workload.teacher) if workload.teacher else None,
        mixed_loss=bool(workload.teacher and getattr(objective, "label_weight", 0)),
    )
    if head := objective.head:
        job = replace(job, model=replace(job.model, scores=max(1, len(head.labels))))
    if plan := objective.rollouts:
        sizes = workload.mean_length, plan.sampling.max_new_tokens, plan.group_size
        job = with_rollouts(
            job, Rollouts(*sizes, updates=plan.updates, is_remote=bool(plan.server))
        )
    return SearchRequest(job, pins)


def _shape(model: api.ModelDescription | None, config: api.Config) -> ModelShape:
    """A workload that was not made by core may have only a config."""
    from meshloom.planner.plugin.shapes import shape_of

    if model is None:
        return planner.read_model(config, any_type=True)
    text = config.get("text_config") or config
    positions = text.get("max_position_embeddings") or text.get("n_positions") or 0
    return replace(shape_of(model), positions=positions)


def _counts(model: ModelShape, config: api.Config) -> set[int]:
    """The model's parameters as a stored plan may have them: exact, or from the config's keys."""
    counts = {model.parameters}
    with suppress(PlanError):
        counts.add(_shape(None, config).parameters)
    return counts


def _cluster(machine: api.Machine) -> Cluster:
    from meshloom.planner.cost.cluster import cluster_like

    if machine.cluster:
        return planner.read_cluster(machine.cluster, machine.devices)
    sizes = machine.devices, machine.devices_per_node, machine.memory_gib, machine.cores
    return cluster_like(machine.device, *sizes)


def _forecast(plan: planner.Plan) -> api.Forecast:
    predicted = plan.predicted
    return api.Forecast(
        parallel=plan.parallel.model_dump(),
        train=plan.train.model_dump(),
        devices=plan.devices,
        step_time_s=predicted.step_time_s,
        peak_memory_mb=predicted.peak_memory_mb,
        usable_memory_mb=predicted.usable_memory_mb,
        summary=plan.summary,
    )


@contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except PlanError as error:
        raise api.UserError(str(error)) from None
