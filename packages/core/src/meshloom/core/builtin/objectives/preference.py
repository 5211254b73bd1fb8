"""Preference tuning on pairs of answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import model_validator

from meshloom.core import api

if TYPE_CHECKING:
    from torch import Tensor


class Preference(api.Objective):
    """Prefer the chosen answer of each pair to the rejected one, as a mean over the pairs."""

    variant: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """`sigmoid` is DPO. The others average over tokens. The last two have no reference."""
    beta: api.Positive | None = None
    """The scale of the rewards. For `orpo`, the odds' weight. Default: 0.1; for `simpo`, 2."""
    margin: api.NonNegative | None = None
    """For `simpo`: by how much the chosen reward should win. The default is 0.5."""

    pairs: ClassVar[bool] = True
    lr_factor: ClassVar[float] = 0.05
    recorded: ClassVar[tuple[str, ...]] = ("reward_chosen", "reward_rejected", "reward_accuracy")

    @model_validator(mode="after")
    def _margin_is_for_simpo(self) -> Self:
        if self.margin is not None and self.variant != "simpo":
            raise ValueError("margin applies only to the variant simpo")
        return self

    @property
    def needs_reference(self) -> bool:
        return self.variant not in ("simpo", "orpo")

    def prepared(
        self, examples: Sequence[api.Example], log_ratios: api.LogRatios
    ) -> Sequence[api.Example]:
        from meshloom.core.builtin.objectives.orpo import with_prompt_labels

        return with_prompt_labels(examples) if self.variant == "orpo" else examples

    @property
    def needs_whole_step(self) -> bool:
        return self.variant == "orpo"

    def build(self) -> api.Loss:
        return self._orpo if self.variant == "orpo" else self._loss

    def _orpo(self, predictions: api.Predictions, batch: api.MicroBatch) -> tuple[Tensor, float]:
        from meshloom.core.builtin.objectives.orpo import orpo_terms

        beta, share = self.beta or 0.1, predictions.share
        cross_entropy, losses, means = orpo_terms(predictions)
        self._record(predictions, beta * means)
        return cross_entropy + beta * losses.sum() * share, len(losses) * share

    def _record(self, predictions: api.Predictions, rewards: Tensor) -> None:
        chosen, rejected = rewards[0::2], rewards[1::2]
        for name, values in zip(self.recorded, (chosen, rejected, chosen > rejected), strict=True):
            predictions.record(name, values.sum() * predictions.share)

    def _loss(self, predictions: api.Predictions, batch: api.MicroBatch) -> tuple[Tensor, float]:
        from torch.nn.functional import logsigmoid

        beta, share = self.beta or (0.1 if self.needs_reference else 2.0), predictions.share
        scores = predictions.log_probabilities()
        if self.needs_reference:
            scores = scores - predictions.reference_log_probabilities()
        if self.variant != "sigmoid":
            scores = scores / predictions.document_labels()
        chosen, rejected = scores[0::2], scores[1::2]
        if self.variant == "ipo":
            losses = (chosen - rejected - 1 / (2 * beta)).square()
        else:
            margin = 0.0 if self.needs_reference else 0.5 if self.margin is None else self.margin
            losses = -logsigmoid(beta * (chosen - rejected) - margin)
        self._record(predictions, beta * scores)
        return losses.sum() * share, len(losses) * share
