"""Line charts of a bounded size. Lines are SVG that stretches, and labels HTML that does not."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from meshloom.core.workflows.report.markup import Markup, figure, tag
from meshloom.core.workflows.report.reading import Series

_MOST_POINTS = 250
_MOST_DOTS = 25
_READINGS = 24
"""The columns that show their values under the pointer."""
_SIDE = 1000
_COLOURS = 8


class _Point(NamedTuple):
    """One step's value, or the mean and the range of neighbouring steps."""

    step: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    grain: float

    @classmethod
    def over(cls, low: float, high: float, least_grain: float = 1e-100) -> Self:
        if high - low <= 1e-9 * abs(high):
            low, high = low - abs(low) / 10, high + (abs(high) / 10 or 1)
        rough = max((high - low) / 5, least_grain)
        unit = 10.0 ** math.floor(math.log10(rough))
        return cls(low, high, next(n * unit for n in (1, 2, 5, 10, 20) if n * unit >= rough))

    def rounded(self) -> Self:
        low, high = math.floor(self.low / self.grain), math.ceil(self.high / self.grain)
        return type(self)(low * self.grain, high * self.grain, self.grain)

    def ticks(self) -> list[float]:
        first, last = self.low / self.grain - 1e-6, self.high / self.grain + 1e-6
        return [n * self.grain for n in range(math.ceil(first), math.floor(last) + 1)]

    def share(self, value: float) -> float:
        return min(max((value - self.low) / (self.high - self.low), 0), 1)

    def label(self, heartbeat: float) -> str:
        for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if heartbeat and self.grain >= size / 2 and self.high >= 5 * size:
                return f"{heartbeat / size:g}{suffix}"
        return f"{heartbeat:g}"


def colour(index: int) -> str:
    """The classes of the run in that place."""
    return f"c{index % _COLOURS}" + " dashed" * (index // _COLOURS % 2)


def chart(title: str, runs: Sequence[tuple[str, Series]], steps: int, zero: bool) -> Markup | None:
    """Draw each run's series, from 0 to `steps`. With `zero`, the values' axis starts there too."""
    lines = {index: _thinned(series) for index, (_, series) in enumerate(runs) if series}
    if not lines:
        return None
    x = _Axis.over(0, max(steps, 1), least_grain=1)
    y = _value_axis([point for line in lines.values() for point in line], zero)
    grid = "".join(f"M0 {_SIDE * (1 - y.share(heartbeat)):.0f}H{_SIDE}" for heartbeat in y.ticks())
    drawing = tag(
        "svg",
        tag("path", d=grid, class_="grid"),
        *(tag("g", *_shapes(line, x, y), class_=colour(index)) for index, line in lines.items()),
        *_readings([(runs[index][0], line) for index, line in lines.items()], x),
        viewBox=f"0 0 {_SIDE} {_SIDE}",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{title}, by step",
    )
    labels = [
        tag("span", axis.label(heartbeat), class_=name, style=f"{side}:{axis.share(heartbeat):.1%}")
        for axis, name, side in ((x, "x", "left"), (y, "y", "bottom"))
        for heartbeat in axis.ticks()
    ]
    return tag("figure", tag("figcaption", title), tag("div", drawing, *labels, class_="plot"))


def _thinned(series: Series) -> list[_Point]:
    """Means of neighbours, with their range, so that a spike of one step stays in sight."""
    steps, size = sorted(series), math.ceil(len(series) / _MOST_POINTS)
    groups = (steps[start : start + size] for start in range(0, len(steps), size))
    points = []
    for group in groups:
        values = [series[step] for step in group]
        mean = sum(values) / len(values)
        points.append(_Point((group[0] + group[-1]) / 2, mean, min(values), max(values)))
    return points


def _value_axis(points: Sequence[_Point], zero: bool) -> _Axis:
    low, high = min(point.low for point in points), max(point.mean for point in points)
    low = min(low, 0) if zero else low
    # An outlier may leave the chart at the top, rather than flatten the lines.
    return _Axis.over(low, min(max(point.high for point in points), 2 * high - low)).rounded()


def _shapes(line: Sequence[_Point], x: _Axis, y: _Axis) -> Iterable[Markup]:
    def place(step: float, value: float) -> str:
        return f"{_SIDE * x.share(step):.0f} {_SIDE * (1 - y.share(value)):.0f}"

    if any(point.low < point.high for point in line):
        edge = [place(p.step, p.high) for p in line] + [place(p.step, p.low) for p in line[::-1]]
        yield tag("path", d=f"M{' '.join(edge)}Z", class_="range")
    means = [place(point.step, point.mean) for point in line]
    yield tag("path", d=f"M{' '.join(means)}", class_="line")
    if len(line) <= _MOST_DOTS:
        yield tag("path", d="".join(f"M{mean}h0" for mean in means), class_="dots")


def _readings(lines: Sequence[tuple[str, Sequence[_Point]]], x: _Axis) -> Iterable[Markup]:
    width = _SIDE / _READINGS
    for column in range(_READINGS):
        start, texts = x.high * column / _READINGS, []
        for name, line in lines:
            last = bisect.bisect_right(line, start + x.high / _READINGS, key=lambda p: p.step) - 1
            if last >= 0 and (point := line[last]).step >= start:
                texts.append(f"{name}, step {point.step:,.0f}: {figure(point.mean)}")
        if texts:
            box = {"x": round(column * width), "width": math.ceil(width), "height": _SIDE}
            yield tag("rect", tag("title", "\n".join(texts)), **box)
