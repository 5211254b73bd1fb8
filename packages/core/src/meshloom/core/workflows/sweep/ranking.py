"""The metric by which runs are ranked, and when their evaluations cannot be compared."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from meshloom.core.recipe.changes import flattened
from meshloom.core.utils.metric_names import is_lower_better

LOSS = "eval_loss"
Mode = Literal["auto", "min", "max"]

_BEFORE_THE_LOSS = ("score", "macro_f1", "accuracy")
_IN_PLACE_OF_THE_LOSS = ("eval_reward_accuracy", "exact_match")


@dataclass(frozen=True)
class Ranking:
    """A number of the evaluations, and which of its ends is better."""

    metric: str
    mode: Literal["min", "max"]

    @classmethod
    def by(cls, metric: str, mode: Mode = "auto") -> Self:
        if mode == "auto":
            return cls(metric, "min" if is_lower_better(metric) else "max")
        return cls(metric, mode)

    def key(self, evaluation: Mapping[str, Any]) -> float:
        """Sorts the best first, and an evaluation without the metric last."""
        if self.metric not in numbers(evaluation):
            return float("inf")
        return float(evaluation[self.metric]) * (1 if self.mode == "min" else -1)

    def describe(self) -> str:
        return f"{self.metric} ({'lower' if self.mode == 'min' else 'higher'} is better)"


def numbers(evaluation: Mapping[str, Any]) -> list[str]:
    """The names of an evaluation's metrics that are numbers."""
    return [key for key, n in evaluation.items() if type(n) in (int, float) and key != "step"]


def shared_metrics(evaluations: Sequence[Mapping[str, Any]]) -> list[str]:
    """The numbers that all of these evaluations have."""
    found = [numbers(evaluation) for evaluation in evaluations]
    return [name for name in found[0] if all(name in own for own in found)] if found else []


def default_metric(shared: Sequence[str], *, same_loss: bool) -> str | None:
    """The most telling of the `shared` metrics. None if there is only a loss that differs."""
    wanted = (*_BEFORE_THE_LOSS, *([LOSS] if same_loss else []), *_IN_PLACE_OF_THE_LOSS)
    return next((name for name in wanted if name in shared), None)


def differing(recipes: Sequence[Mapping[str, Any]], prefixes: Iterable[str]) -> list[str]:
    """The keys at or under `prefixes` in which the recipes differ."""
    flat, starts = [dict(flattened(one)) for one in recipes], tuple(f"{p}." for p in prefixes)
    keys = dict.fromkeys(key for one in flat for key in one if f"{key}.".startswith(starts))
    return [key for key in keys if any(one.get(key) != flat[0].get(key) for one in flat)]


def changing_the_rows(recipes: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys that give these runs different rows to be evaluated on."""
    is_split = any(type(dict(flattened(one)).get("data.eval")) is float for one in recipes)
    of_the_split = ("data.split_seed", "data.train", "data.max_rows") if is_split else ()
    return differing(recipes, ("data.eval", *of_the_split))
