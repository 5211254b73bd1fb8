"""Arguments that exist because LitData's users pass them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshloom.data.errors import OptionError


@dataclass(frozen=True)
class TokensLoader:
    """Marks samples as 1-D runs of tokens, to be read back in blocks of `block_size`."""

    block_size: int | None = None


def token_loader(item_loader: Any) -> TokensLoader | None:
    """Interpret `item_loader`. Other formats are detected, so their loaders change nothing."""
    name = type(item_loader).__name__
    if name == "TokensLoader":
        # LitData's own class keeps the size in a private attribute.
        size = getattr(item_loader, "block_size", None) or getattr(item_loader, "_block_size", None)
        return TokensLoader(size)
    if item_loader is not None and name not in ("PyTreeLoader", "ParquetLoader"):
        raise OptionError(f"item_loader={name} is not supported. Use TokensLoader or none.")
    return None


def check_litdata_options(
    given: Mapping[str, Any], ignored: tuple[str, ...], refused: tuple[str, ...]
) -> None:
    """Let through LitData's tuning options, which change no sample, and refuse what would."""
    for name, value in given.items():
        if name not in ignored + refused:
            raise TypeError(f"Unexpected keyword argument {name!r}.")
        if name in refused and value:
            raise OptionError(f"LitData's option {name!r} is not supported. Leave it out.")
