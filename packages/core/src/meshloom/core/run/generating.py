"""`meshloom generate` as a function."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from meshloom.core import api
from meshloom.core.console import log
from meshloom.core.model import sources
from meshloom.core.run.folder import RunFolder
from meshloom.core.run.inference import Standalone, recipe_for


def generate(
    source: str | Path,
    prompt: str,
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    chat: bool | None = None,
    images: Sequence[str | Path] = (),
) -> str:
    """Answer `prompt` with a run's newest checkpoint, or with any other `model.source`.

    With `chat` the prompt is a user's turn, and otherwise text to continue. The default follows
    what the run was trained on. A `temperature` of 0 always takes the likeliest token.
    `images` are files that come before the prompt's text.
    """
    source = str(source)
    if chat is None:
        chat = _was_trained_on_chats(Path(source).expanduser())
    model, recipe = Standalone.of_source(source), recipe_for(source)
    tokenizer = recipe.data.tokenizer(sources.data_context(recipe))
    start = _encoded(tokenizer, prompt, chat, images)
    ids = start.input_ids.tolist()
    limit = _room(model.size, len(ids), max_new_tokens)
    advance, generator = model.next_logits(start), torch.Generator().manual_seed(seed)
    reply: list[int] = []
    while len(reply) < limit:
        # Rows past the tokenizer's vocabulary only pad the embedding.
        logits = advance(torch.tensor([reply[-1:] or ids]))[: tokenizer.vocab_size]
        if (token := _pick(logits, temperature, generator)) in tokenizer.stop_ids:
            break
        reply.append(token)
    else:
        log.info("The reply was cut off at %d tokens.", limit)
    return tokenizer.decode(reply)


def _encoded(
    tokenizer: api.Tokenizer, prompt: str, chat: bool, images: Sequence[str | Path]
) -> api.Example:
    if not images:
        ids = np.array(tokenizer.encode_prompt(prompt, chat=chat), np.int64)
        return api.Example(ids, np.full_like(ids, api.IGNORE))
    if not (chat and isinstance(tokenizer, api.ChatTokenizer)):
        raise api.UserError("An image needs a chat template. Add --chat, or leave out --image.")
    return tokenizer.encode_chat([("user", prompt)], list(map(str, images)))


def _was_trained_on_chats(path: Path) -> bool:
    """For a run folder, its exports and its checkpoints. Any other model is taken for a chat's."""
    depth = 2 if path.parent.name == "checkpoints" else int(path.name.startswith("export"))
    return bool(RunFolder(path.joinpath(*[".."] * depth)).facts().get("chat", True))


def _room(size: api.Dimensions, prompt_tokens: int, wanted: int) -> int:
    if prompt_tokens == 0:
        raise api.UserError("The prompt is empty.")
    if size.positions is not None and prompt_tokens >= size.positions:
        raise api.UserError(
            f"The prompt has {prompt_tokens} tokens, and the model only {size.positions} positions."
        )
    return wanted if size.positions is None else min(wanted, size.positions - prompt_tokens)


def _pick(logits: torch.Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    return int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator))
