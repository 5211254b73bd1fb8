"""A step's examples, for an objective that learns from the model's own replies."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshloom.core import api
from meshloom.core.distributed.context import DistContext
from meshloom.core.generation.per_label import per_label
from meshloom.core.loss.predictions import HeadPredictions
from meshloom.core.model.no_grad import NoGradForward
from meshloom.core.recipe.schema import Recipe
from meshloom.core.rollouts.judge import Group, Judge, Logged, TrainerState, mean, reward_metrics
from meshloom.core.rollouts.replies import Replier, Seeds, on_main
from meshloom.core.training.reference import StartingPolicy
from meshloom.core.training.remote_sampling import RemoteSampling
from meshloom.core.training.train_module import TrainModule
from meshloom.core.utils.console import log

_FLAT_STEPS = 10
"""After so many steps in a row without a signal, and each time that this doubles, a run says so."""


@dataclass(frozen=True)
class Experience:
    """What one batch of prompts gave."""

    examples: Sequence[api.Example]
    metrics: dict[str, float | None]
    record: dict[str, Any]
    """Its line of rollouts.jsonl, without the step."""


def build_judge(recipe: Recipe, data: api.PreparedData, ranks: DistContext) -> Judge | None:
    """The objective's rewards, on the main rank. Collective."""
    if not (plan := recipe.objective.rollouts):
        return None
    with ranks.untimed_section():  # a reward model may have to be downloaded
        if not ranks.is_main:
            return None
        parts = filter(None, (data.train, data.eval))
        prompts = (
            one for part in parts for at in range(len(part)) for one in part.read(0, at, at + 1)
        )
        return Judge(plan.rewards, plan.timeout, prompts)


class OnPolicy:
    """Samples, judges, and lets the objective make examples of the replies.

    Every method is collective, and returns the same on every rank.

    Args:
        recipe: Its objective has `rollouts`.
        train_module: The model that is scored.
        replier: Samples with that model.
        judge: The plan's rewards, on the main rank.
        ranks: The job.
        remote: Samples the replies to train on, if a server is to.
    """

    def __init__(
        self,
        recipe: Recipe,
        train_module: TrainModule,
        replier: Replier,
        judge: Judge | None,
        ranks: DistContext,
        remote: RemoteSampling | None = None,
    ) -> None:
        assert recipe.objective.rollouts
        self.plan, self._objective = recipe.objective.rollouts, recipe.objective
        self._module, self._replier, self._judge, self._ranks = train_module, replier, judge, ranks
        self._forward = NoGradForward(
            train_module.model, train_module.batcher.accelerator.logits_per_slice
        )
        self._seed, self._flat_steps, self._remote = recipe.train.seed, 0, remote

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def collect(
        self,
        prompts: Sequence[api.Example],
        state: TrainerState,
        following: Callable[[], Sequence[api.Example]],
    ) -> Experience:
        """Return the experience of the step after `state`. `following` reads the next's prompts."""
        step = state.global_step + 1
        if remote := self._remote:
            groups = remote.replies(step, prompts, following() if remote.overlaps else ())
        else:
            seeds = Seeds(self._seed, step)(prompts, self.plan.group_size)
            groups = self._replier(prompts, self.plan.sampling, seeds)
        logged = self._judged(groups, state)
        metrics = reward_metrics(groups)
        examples = self.examples(groups)
        if self.plan.rewards:
            metrics |= _spread(groups)
            self._warn_if_flat(metrics, trains=bool(examples))
        if self.plan.tools:
            replies = [reply for group in groups for reply in group]
            results = (sum(m["role"] == "tool" for m in reply.messages) for reply in replies)
            metrics["tool_calls"] = statistics.fmean(results)
        metrics |= {f"logged/{name}": value for name, value in logged.metrics.items()}
        return Experience(examples, metrics, _record(groups, logged))

    def evaluation_replies(
        self, prompts: Sequence[api.Example], state: TrainerState
    ) -> list[list[api.Rollout]]:
        """Return one judged reply to each prompt. The random numbers are the same at every step."""
        groups = self._replier(prompts, self.plan.sampling, Seeds(self._seed, 0)(prompts, 1))
        self._judged(groups, state)
        return groups

    def examples(self, groups: Sequence[Group]) -> Sequence[api.Example]:
        return self._objective.examples(groups, self._score)

    def _judged(self, groups: Sequence[Group], state: TrainerState) -> Logged:
        replies = [reply for group in groups for reply in group]

        def judge() -> tuple[Logged, list[Any]]:
            assert self._judge
            return self._judge(groups, state), [(one.reward, one.rewards) for one in replies]

        logged, values = on_main(self._ranks, judge)
        for reply, own in zip(replies, values, strict=True):
            reply.reward, reply.rewards = own
        return logged

    def _score(
        self, examples: Sequence[api.Example], *, reference: bool = False
    ) -> list[NDArray[np.float64]]:
        """Implements `api.LabelScorer`."""
        compute = partial(HeadPredictions.label_log_probabilities, sampling=self.plan.sampling)
        if not reference:
            return per_label(self._forward, self._module.batcher, examples, compute)
        if not isinstance(start := self._module.reference, StartingPolicy):
            raise api.RunError("The objective asks for a reference, and must set needs_reference.")
        with start.running() as forward:
            return per_label(forward, self._module.batcher, examples, compute)

    def _warn_if_flat(self, metrics: dict[str, float | None], *, trains: bool) -> None:
        differ = metrics["groups_with_advantage"]
        self._flat_steps = 0 if differ and trains else self._flat_steps + 1
        times, rest = divmod(self._flat_steps, _FLAT_STEPS)
        if rest or times.bit_count() != 1:
            return
        reward, truncated = metrics["reward"], metrics["truncated"] or 0
        if differ:
            log.warning(
                "For %d steps, no reply has been trained on, so the model learns nothing. %.0f%% "
                "of the replies are cut off: raise objective.max_new_tokens, or turn off "
                "objective.mask_truncated.",
                *(self._flat_steps, 100 * truncated),
            )
            return
        log.warning(
            "For %d steps, no reply has had another reward than the rest of its group, so the "
            "model learns nothing. The mean reward is %s, and %.0f%% of the replies are cut off. "
            "Look at rollouts.jsonl: the task may be too hard or too easy, or a reward may expect "
            "another format.",
            *(self._flat_steps, reward if reward is None else f"{reward:.3g}", 100 * truncated),
        )


def _rewards(group: Group) -> list[float]:
    return [reply.reward for reply in group if reply.reward is not None]


def _spread(groups: Sequence[Group]) -> dict[str, float | None]:
    every = [reward for group in groups for reward in _rewards(group)]
    return {
        "reward_std": statistics.stdev(every) if len(every) > 1 else 0.0,
        "groups_with_advantage": mean([len(set(_rewards(group))) > 1 for group in groups]),
    }


def _record(groups: Sequence[Group], logged: Logged) -> dict[str, Any]:
    """The best and the worst reply of the group in which they differ most, and a digest of all."""
    replies = [reply for group in groups for reply in group]
    digest = xxhash.xxh3_64_hexdigest(
        json.dumps([(one.ids, one.reward) for one in replies]).encode()
    )
    group = max(groups, key=lambda own: np.ptp(_rewards(own) or [0]))
    ranked = sorted((one for one in group if one.reward is not None), key=lambda r: r.reward or 0)

    def shown(reply: api.Rollout) -> dict[str, Any]:
        at = next(index for index, other in enumerate(replies) if other is reply)
        extra = {name: str(values[at]) for name, values in logged.columns.items()}
        text = _transcript(reply.messages)
        return {"text": text, "reward": reply.reward, **({"extra": extra} if extra else {})}

    prompt, (worst, *_, best) = group[0].prompt, [*(ranked or group[:1])] * 2
    given = prompt.extras.get("prompt", "")
    text = given if isinstance(given, str) else _transcript(given)
    shared = {"origin": prompt.origin, "prompt": text}
    return {**shared, "best": shown(best), "worst": shown(worst), "digest": digest}


def _transcript(messages: Sequence[api.Message]) -> str:
    def said(message: api.Message) -> str:
        calls = (json.dumps(call["function"]) for call in message.get("tool_calls", ()))
        return "\n".join(filter(None, [message["content"], *calls]))

    if len(messages) == 1:
        return said(messages[0])
    return "\n\n".join(f"{message['role']}: {said(message)}" for message in messages)
