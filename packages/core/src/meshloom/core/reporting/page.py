"""Lay the report out."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from importlib import resources

from meshloom.core import api
from meshloom.core.reporting import tables
from meshloom.core.reporting.charts import chart, colour
from meshloom.core.reporting.markup import Markup, figure, shortened, table, tag
from meshloom.core.reporting.reading import Run, number

SIGNATURE = '<!doctype html>\n<html lang="en" class="meshloom-report">'
_META = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
# Each known metric's title, and whether its axis starts at zero.
_CURVES = {
    "loss": ("Loss", False),
    "eval_loss": ("Evaluation loss", False),
    "exact_match": ("Exact match", True),
    "token_accuracy": ("Token accuracy", True),
    "lr": ("Learning rate", True),
    "grad_norm": ("Gradient norm, before clipping", True),
    "tokens_per_s": ("Tokens per second", True),
    "step_time_s": ("Step time (s)", True),
    "data_wait_s": ("Wait for data (s)", True),
    "mfu": ("Share of peak FLOP/s", True),
    "peak_memory_mb": ("Peak memory (MiB)", True),
    "tokens": ("Tokens per step", True),
}
_NOT_DRAWN = ("label_tokens", "computed_tokens", "tflops")
_MOST_CHARTS, _MOST_SPIKES, _MOST_SAMPLES, _SAMPLED_STEPS = 30, 20, 8, 5


def page(runs: Sequence[Run]) -> str:
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    now = datetime.datetime.now().astimezone()
    body = tag(
        "body",
        tag("h1", title),
        tag("p", f"A meshloom report, as of {now:%Y-%m-%d %H:%M %Z}", class_="note"),
        *(tag("p", f"{run.name}: {text}", class_="fault") for run in runs for text in run.faults),
        _side_by_side(runs, tables.overview),
        _curves(runs),
        _part("Samples", *(part for n, run in enumerate(runs) for part in _samples(runs, n, run))),
        _part("Loss spikes", _spikes(runs)),
        _part(
            "Planned against measured",
            _side_by_side(runs, tables.plan),
            note="The plan counts tensors on the fullest device. On a CPU, the measured memory "
            "is that of the whole process.",
        ),
        _part("Data", _side_by_side(runs, tables.data)),
        _recipes(runs),
    )
    style = Markup(resources.files(__package__).joinpath("style.css").read_text("utf-8"))
    head = tag("head", Markup(_META), tag("title", f"{title} - meshloom"), tag("style", style))
    return f"{SIGNATURE}{head}{body}</html>\n"


def _part(title: str, *content: Markup | None, note: str | None = None) -> Markup | None:
    remark = tag("p", note, class_="note") if note else None
    return tag("section", tag("h2", title), remark, *content) if any(content) else None


def _label(index: int, run: Run) -> Markup:
    return tag("span", tag("i", class_=colour(index)), run.name, class_="run")


def _side_by_side(
    runs: Sequence[Run], describe: Callable[[Run], tables.Column], *, differing: bool = False
) -> Markup | None:
    columns = [describe(run) for run in runs]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name) for column in columns)] for name in names]
    heads = ["", *(_label(*pair) for pair in enumerate(runs))] if len(runs) > 1 else []
    return table(heads, (row for row in rows if not differing or len(set(row[1:])) > 1))


def _curves(runs: Sequence[Run]) -> Markup | None:
    found = dict.fromkeys(key for run in runs for key in (*run.eval, *run.train))
    keys = [key for key in _CURVES | found if key not in _NOT_DRAWN][:_MOST_CHARTS]
    steps, charts = max(run.step for run in runs), []
    for key in keys:
        title, zero = _CURVES.get(key, (tables.title_of(key), False))
        series = [(run.name, run.train.get(key) or run.eval.get(key, {})) for run in runs]
        charts.append(chart(title, series, steps, zero))
    if not any(charts):
        return tag("p", "No step has been recorded yet.", class_="note")
    legend = tag("p", *(_label(*pair) for pair in enumerate(runs)), class_="legend")
    return _part(
        "Curves",
        legend if len(runs) > 1 else None,
        tag("div", *charts, class_="charts"),
        note="By step. Where a line is shaded, it is the mean of neighbouring steps, and the "
        "shade is their range.",
    )


def _samples(runs: Sequence[Run], index: int, run: Run) -> Iterator[Markup]:
    """For each prompt, the replies at a few steps from the first to the last."""
    steps = sorted(run.samples)
    if not steps:
        return
    if len(runs) > 1:
        yield tag("h3", _label(index, run))
    places = (round(n * (len(steps) - 1) / (_SAMPLED_STEPS - 1)) for n in range(_SAMPLED_STEPS))
    shown = [steps[place] for place in dict.fromkeys(places)]
    latest = run.samples[steps[-1]]
    for sample in latest[:_MOST_SAMPLES]:
        rows = [(key.capitalize(), sample.get(key)) for key in ("row", "prompt", "expected")]
        for step in shown:
            same = [one for one in run.samples[step] if one.get("prompt") == sample.get("prompt")]
            same = [one for one in same if one.get("row") == sample.get("row")]
            rows += [(f"Step {step:,}", one.get("reply")) for one in same[:1]]
        texts = [(name, _quoted(text)) for name, text in rows if text is not None]
        yield tag("div", table([], texts), class_="sample")
    if len(latest) > _MOST_SAMPLES:
        more = f"{len(latest) - _MOST_SAMPLES} more prompts are in metrics.jsonl."
        yield tag("p", more, class_="note")


def _quoted(text: object) -> Markup:
    return tag("bdi", shortened(text)) if str(text).strip() else tag("em", "(empty)", class_="note")


def _spikes(runs: Sequence[Run]) -> Markup | None:
    rows = []
    for index, run in enumerate(runs):
        label = _label(index, run) if len(runs) > 1 else None
        highest = sorted(run.spikes, key=lambda spike: -(number(spike.get("loss")) or 0))
        for spike in sorted(highest[:_MOST_SPIKES], key=lambda spike: spike["step"]):
            losses = [figure(number(spike.get(key)) or 0) for key in ("loss", "usual")]
            origins = found if isinstance(found := spike.get("rows"), list) else []
            step = tag("span", label, f"Step {spike['step']:,}")
            rows.append([step, *losses, shortened(api.listing(map(str, origins), 16))])
    return table(["", "Loss", "Recent loss", "Rows of the step"], rows)


def _recipes(runs: Sequence[Run]) -> Markup | None:
    whole = _side_by_side(runs, tables.settings)
    return _part(
        "Recipe" if len(runs) == 1 else "Where the recipes differ",
        _side_by_side(runs, tables.settings, differing=True),
        whole and tag("details", tag("summary", "All keys"), whole),
    )
