"""The decoding loop: extend prompts a token at a time, until each reply ends."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from meshloom.core import api

NextTokens = Callable[[Mapping[int, Sequence[int]]], Sequence[int]]
"""From the unfinished replies, by the index of their prompt, to the next token of each."""


@dataclass
class Reply:
    """The tokens that were generated for one prompt."""

    tokens: list[int] = field(default_factory=list)
    """Without the stop token."""
    stopped: bool = False
    """Whether a stop token ended it, and not the limit."""


def decode(
    next_tokens: NextTokens,
    prompts: Sequence[api.Example],
    max_new_tokens: int,
    stop_ids: Collection[int],
    positions: int | None,
) -> list[Reply]:
    """Return a reply to each prompt, within `max_new_tokens` and the model's `positions`."""
    limits = [_limit(len(prompt.input_ids), max_new_tokens, positions) for prompt in prompts]
    replies = [Reply() for _ in prompts]
    while going := {
        index: reply.tokens
        for index, reply in enumerate(replies)
        if not reply.stopped and len(reply.tokens) < limits[index]
    }:
        for index, token in zip(going, next_tokens(going), strict=True):
            if token in stop_ids:
                replies[index].stopped = True
            else:
                replies[index].tokens.append(token)
    return replies


def _limit(prompt_tokens: int, wanted: int, positions: int | None) -> int:
    if prompt_tokens == 0:
        raise api.UserError("The prompt is empty.")
    if positions is not None and prompt_tokens >= positions:
        raise api.UserError(
            f"The prompt has {prompt_tokens} tokens, and the model only {positions} positions."
        )
    return wanted if positions is None else min(wanted, positions - prompt_tokens)
