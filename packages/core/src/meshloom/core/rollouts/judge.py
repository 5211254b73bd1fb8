"""Give each reply its rewards, by calling the reward functions as TRL does."""

import copy
import inspect
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from meshloom.core import api
from meshloom.core.rollouts.user_code import Hung, call_all, described

Group = Sequence[api.Rollout]
_Call = Callable[[], Any]
_NOT_PASSED = ("prompt", "completion")
_ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "reference_answers")
_ALWAYS_PASSED_ONCE = ("trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class TrainerState:
    """What a reward is told of the run, under the names of transformers' `TrainerState`."""

    global_step: int
    """The steps that are done."""
    max_steps: int
    epoch: float = 0.0


@dataclass(frozen=True)
class Logged:
    """What the rewards passed to `log_metric` and to `log_extra`."""

    metrics: dict[str, float | None]
    """The mean of each, or None if that is not finite."""
    columns: dict[str, list[Any]]
    """A value for each reply."""


class Judge:
    """Holds the functions of `rewards`. One that takes more than `timeout` seconds has hung.

    `prompts` are searched for the columns that the functions name, which a step's rows may lack.
    """

    def __init__(
        self, rewards: Sequence[api.Reward], timeout: float, prompts: Iterable[api.Example] = ()
    ) -> None:
        self._timeout, seen = timeout, Counter[str]()
        self._rewards: dict[str, tuple[float, api.RewardFunction]] = {}
        for reward in rewards:
            seen[label := reward.label] += 1
            name = label if seen[label] == 1 else f"{label}_{seen[label]}"
            self._rewards[name] = reward.weight, reward.build()
        self._columns = _named_columns(
            [function for _, function in self._rewards.values()], prompts
        )

    def __call__(self, groups: Sequence[Group], state: TrainerState) -> Logged:
        """Set `rewards` and `reward` of every reply, or raise `RolloutError`."""
        replies = [reply for group in groups for reply in group]
        metrics, columns = defaultdict[str, list[float]](list), dict[str, list[Any]]()
        context = {
            "trainer_state": state,
            "log_metric": lambda name, value: metrics[str(name)].append(float(value)),
            "log_extra": lambda name, values: columns.update({str(name): list(values)}),
        }
        known = self._columns | _keywords(replies).keys()
        call = partial(_call, context=context, columns=known)
        calls = [call(function, replies) for _, function in self._rewards.values()]
        for name, returned in zip(self._rewards, call_all(calls, self._timeout), strict=True):
            if fault := self._fault(returned, len(replies)):
                raise self._error(name, fault, groups, partial(call, self._rewards[name][1]))
            for reply, value in zip(replies, returned, strict=True):
                reply.rewards[name] = _number(value, name, reply)
        for reply in replies:
            given = [
                (self._rewards[name][0], n) for name, n in reply.rewards.items() if n is not None
            ]
            reply.reward = sum(weight * n for weight, n in given) if given else None
        finite = {name: all(map(math.isfinite, values)) for name, values in metrics.items()}
        means = {name: mean(values) if finite[name] else None for name, values in metrics.items()}
        return Logged(
            means, {name: own for name, own in columns.items() if len(own) == len(replies)}
        )

    def _fault(self, returned: Any, count: int) -> str | None:
        if isinstance(returned, Hung):
            return f"did not return within its timeout of {self._timeout:g} seconds"
        if isinstance(returned, api.UserError):
            return f"failed: {str(returned).rstrip('.')}"
        if isinstance(returned, BaseException):
            return f"raised {described(returned)}"
        is_list = hasattr(returned, "__len__") and getattr(returned, "ndim", 1) != 0
        if not is_list or isinstance(returned, str | dict | set):
            return f"returned a {type(returned).__name__}, and should return a list of numbers"
        if len(returned) != count:
            return f"returned {len(returned)} values for {count} completions"
        return None

    def _error(
        self, name: str, fault: str, groups: Sequence[Group], call: Callable[[Group], _Call]
    ) -> api.RolloutError:
        """Find the row, by calling the reward on one prompt's replies at a time."""
        rows = [group[0].prompt.origin for group in groups]
        for group in groups if len(groups) > 1 else ():
            (returned,) = call_all([call(group)], self._timeout)
            if alone := self._fault(returned, len(group)):
                fault, rows = alone, [group[0].prompt.origin]
                break
        return api.RolloutError(f"On {api.listing(rows)}, the reward {name} {fault}.")


def _number(value: Any, name: str, reply: api.Rollout) -> float | None:
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise api.RolloutError(
            f"On {reply.prompt.origin}, the reward {name} returned {value!r:.80}. It should return "
            "a finite number, or None to abstain."
        )
    return number


def _named_columns(
    functions: Sequence[api.RewardFunction], prompts: Iterable[api.Example]
) -> set[str]:
    """Those of the functions' required parameters that some row has. It reads until all are met."""
    wanted = {
        one.name
        for function in functions
        for one in inspect.signature(function).parameters.values()
        if one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
    }.difference(_NOT_PASSED, _ALWAYS_PASSED, _ALWAYS_PASSED_ONCE)
    missing, rest = set(wanted), iter(prompts)
    while missing and (prompt := next(rest, None)):
        missing.difference_update(prompt.extras.get("row", {}))
    return wanted - missing


def _call(
    function: api.RewardFunction, replies: Group, context: dict[str, Any], columns: Collection[str]
) -> _Call:
    """Each function gets copies, which it may change, of the keywords that it takes."""
    absent: dict[str, Any] = {name: [None] * len(replies) for name in columns}
    keywords = absent | copy.deepcopy(_keywords(replies)) | context
    parameters = inspect.signature(function).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        keywords = {name: value for name, value in keywords.items() if name in parameters}
    return partial(function, **keywords)


def _keywords(replies: Group) -> dict[str, list[Any]]:
    extras = [reply.prompt.extras for reply in replies]
    rows = [own.get("row", {}) for own in extras]
    names = dict.fromkeys(name for row in rows for name in row if name not in _NOT_PASSED)
    prompts = [own.get("prompt", "") for own in extras]
    return {
        **{name: [row.get(name) for row in rows] for name in names},
        "prompts": prompts,
        "completions": [
            reply.text if isinstance(prompt, str) else reply.messages
            for prompt, reply in zip(prompts, replies, strict=True)
        ],
        "completion_ids": [reply.ids for reply in replies],
        "reference_answers": [own.get("answer") for own in extras],
    }


def reward_metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    """The mean reward, each function's if there are several, and the replies' lengths."""
    replies = [reply for group in groups for reply in group]
    line: dict[str, float | None] = {}
    if names := list(replies[0].rewards):
        line["reward"] = mean([reply.reward for reply in replies])
    for name in names if len(names) > 1 else ():
        line[f"reward/{name}"] = mean([reply.rewards[name] for reply in replies])
    line["completion_length"] = statistics.fmean(sum(reply.is_sampled) for reply in replies)
    line["truncated"] = statistics.fmean(reply.finish_reason == "length" for reply in replies)
    return line


def mean(values: Sequence[float | None]) -> float | None:
    """Of the values that are not None. None if all are."""
    given = [value for value in values if value is not None]
    return statistics.fmean(given) if given else None
