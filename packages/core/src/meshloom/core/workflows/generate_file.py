"""`meshloom generate --prompts` as a function: a reply to each row of a file."""

import dataclasses
import glob
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.distributed.context import DistContext, init_distributed
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.generation.generator import check_prompt
from meshloom.core.model import sources
from meshloom.core.recipe.loading import words
from meshloom.core.recipe.schema import Recipe
from meshloom.core.rollouts.replies import Seeds
from meshloom.core.setup import inference
from meshloom.core.setup.auto import find_hardware
from meshloom.core.utils.console import errors_only, log, messages_by_default
from meshloom.core.utils.files import replacing
from meshloom.core.workflows import generate, launch
from meshloom.core.workflows.scorer import Scorer, stored_head

_REPLIES_AT_ONCE = 2048
"""For each rank. They are written before the next start, so memory does not follow the file."""
_REPORT_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class _Job:
    prompts: str
    prompting: api.Prompting
    output: Path
    sampling: api.Sampling
    samples: int
    seed: int
    scores: bool
    """Whether the model is a classifier or a reward model."""


def generate_file(
    source: str | Path,
    prompts: str | Path,
    output: str | Path,
    *,
    samples: int = 1,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    stop: Sequence[str] = (),
    system: str | None = None,
    seed: int = 0,
    chat: bool | None = None,
    overrides: Sequence[str] = (),
    nproc: int = 1,
) -> Path:
    """Answer each row of `prompts`, which is anything that `data.train` reads, and return `output`.

    `output` gets a line of JSON for each of a row's `samples`, in the rows' order: the row's
    columns, `completion`, `completion_ids` and `finish_reason`. A row's own last answer is held
    back. `overrides` say how to read the file, as in `data.columns={prompt: question}`. Each of
    `nproc` ranks loads the whole model. The other arguments are those of `generate`.

    A classifier gives `prediction` and `probabilities`. A reward model gives the `score` of the
    row's own answer, and for a pair also the `rejected_score`.
    """
    sampling = generate.checked_sampling(
        max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, top_k=top_k, stop=stop
    )
    if samples < 1 or (samples > 1 and not temperature):
        raise api.UserError(
            f"There are to be {samples} samples. Ask for one, or for more at a temperature above 0."
        )
    source, output, overrides = str(source), Path(output).expanduser().absolute(), words(overrides)
    _check_output(output, Path(prompts).expanduser())
    if others := [one for one in overrides if not one.startswith(("data.", "model.vision"))]:
        raise api.UserError(f"Only keys of data and model.vision apply here, and not {others[0]}.")
    recipe = inference.recipe_for(source, overrides=overrides)
    system, chat = generate.prompting_of(source, system, chat)
    as_run = not any(one.startswith("data.columns") for one in overrides)
    prompting = api.Prompting(system, chat, columns_are_hints=as_run)
    if (scores := bool(stored_head(source))) and (samples > 1 or temperature or system):
        raise api.UserError(
            f"{source} only scores. Leave out --samples, --temperature and --system."
        )
    job = _Job(str(prompts), prompting, output, sampling, samples, seed, scores)
    with messages_by_default():
        launch.on_ranks(nproc, recipe, _answer_file, job, is_replicated=True)
    return output


def _check_output(output: Path, prompts: Path) -> None:
    if output.exists() and not output.is_file():
        raise api.UserError(f"{output} is a folder, a pipe or a device. Name a file.")
    matches = glob.iglob(str(prompts), recursive=True)  # noqa: PTH207 (it may be absolute)
    if any(
        output.resolve().is_relative_to(Path(one).resolve()) for one in (str(prompts), *matches)
    ):
        raise api.UserError(
            f"{output} has the prompts, or is in their folder. Name a file somewhere else."
        )


def _answer_file(rank_info: RankInfo, recipe: Recipe, job: _Job) -> None:
    accelerator = find_hardware(recipe, rank_info.local_world_size).accelerator
    with (
        errors_only(unless=rank_info.rank == 0),
        init_distributed(rank_info, accelerator, recipe.sizes.timeout) as ranks,
        launch.explaining_memory(),
        ranks.no_timeout(),  # the ranks work apart, and one may have all the long replies
        replacing(job.output) if ranks.is_main else nullcontext() as file,
    ):
        context = dataclasses.replace(sources.data_context(recipe), show_progress=ranks.is_main)
        data = recipe.data.read_prompts(
            job.prompts, dataclasses.replace(context, prompts=job.prompting, scored=job.scores)
        )
        if job.scores:
            _check_form(str(recipe.model.source), data, job)
        for note in data.notes:
            log.info("%s", note)
        for line in (
            _scores(recipe, data, ranks) if job.scores else _lines(recipe, data, job, ranks)
        ):
            if file:
                text = json.dumps(line, ensure_ascii=False, allow_nan=False)
                file.write(f"{text}\n".encode(errors="backslashreplace"))


def _lines(
    recipe: Recipe, data: api.PreparedData, job: _Job, ranks: DistContext
) -> Iterator[dict[str, Any]]:
    sees = recipe.model.vision is not None
    model = inference.load_source(str(recipe.model.source), vision=sees, rank_info=ranks.rank_info)
    progress = _Progress(len(data.train) * job.samples, ranks.world_size)
    replier, seeds = generate.replier_of(model, data.tokenizer, progress), Seeds(job.seed, 0)
    size, cut = max(_REPLIES_AT_ONCE // job.samples, 1) * ranks.world_size, 0
    mine, positions = slice(ranks.rank, None, ranks.world_size), model.dims.positions
    if positions and data.longest >= positions:  # now, and not after hours of answering
        for prompt in itertools.chain.from_iterable(_chunks(data.train, size)):
            check_prompt(prompt, positions)
    for prompts in _chunks(data.train, size):
        groups = replier(prompts[mine], job.sampling, seeds(prompts, job.samples)[mine])
        by_rank = ranks.all_gather([list(map(_columns, group)) for group in groups])
        for index, prompt in enumerate(prompts):
            for columns in by_rank[index % ranks.world_size][index // ranks.world_size]:
                cut += columns["finish_reason"] == "length"
                yield _beside(prompt.extras["row"], columns)
    if cut:
        log.info("%d of %d replies were cut off. See --max-new-tokens.", cut, progress.total)


def _chunks(rows: api.Examples, size: int) -> Iterator[Sequence[api.Example]]:
    for start in range(0, len(rows), size):
        yield rows.read(0, start, min(start + size, len(rows)))


def _check_form(source: str, data: api.PreparedData, job: _Job) -> None:
    """A run's scores mean nothing for rows of another form than it was trained on."""
    if (home := RunFolder.around(source)) and home.facts().get("chat", data.chat) != data.chat:
        wanted = "a `text`" if data.chat else "`prompt` and `response`, or `messages`"
        raise api.UserError(
            f"The rows of {job.prompts} are not like those that {source} was trained on. Give rows "
            f"with {wanted}, or name those columns in data.columns."
        )


def _scores(recipe: Recipe, data: api.PreparedData, ranks: DistContext) -> Iterator[dict[str, Any]]:
    scorer, size = Scorer(recipe, ranks.rank_info), _REPLIES_AT_ONCE * ranks.world_size
    for rows in _chunks(data.train, size):
        by_rank = ranks.all_gather(_scored(scorer, rows[ranks.rank :: ranks.world_size]))
        for index, row in enumerate(rows):
            columns = by_rank[index % ranks.world_size][index // ranks.world_size]
            yield _beside(row.extras["row"], columns)


def _scored(scorer: Scorer, rows: Sequence[api.Example]) -> list[dict[str, Any]]:
    results, lines = iter(scorer.results(rows)), []
    for row in rows:
        own, rejected = next(results), next(results) if row.documents else {}
        lines.append(own | {f"rejected_{name}": value for name, value in rejected.items()})
    return lines


def _columns(reply: api.Rollout) -> dict[str, Any]:
    return {
        "completion": reply.text,
        "completion_ids": reply.ids,
        "finish_reason": reply.finish_reason,
    }


def _beside(row: dict[str, Any], results: dict[str, Any]) -> dict[str, Any]:
    """A column that has a result's name is kept as `original_NAME`."""

    def name_of(name: str) -> str:
        new = name
        while new in results or (new != name and new in row):
            new = f"original_{new}"
        return new

    return {name_of(name): value for name, value in row.items()} | results


class _Progress:
    """Reports the replies that are done, as estimated from those of the main rank."""

    def __init__(self, total: int, ranks: int) -> None:
        self.total, self._ranks, self._done = total, ranks, 0
        self._started = self._reported = time.monotonic()

    def __call__(self, ended: int) -> None:
        self._done, now = min(self._done + ended * self._ranks, self.total), time.monotonic()
        if now - self._reported >= _REPORT_SECONDS:
            self._reported = now
            log.info("%d of %d replies in %.0f s.", self._done, self.total, now - self._started)
