"""From the files that people have to token ids and labels. Needs `meshloom-data[text]`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshloom.data.text.dataset.inspection import inspect_data
    from meshloom.data.text.dataset.load import TextSource, load_data, prepare
    from meshloom.data.text.options import TextOptions
    from meshloom.data.text.tokenize.tokenizer import load_tokenizer

__all__ = ["TextOptions", "TextSource", "inspect_data", "load_data", "load_tokenizer", "prepare"]

# Loaded on first use: validating a recipe imports this package.
_MODULES = {
    "TextOptions": "options",
    "inspect_data": "dataset.inspection",
    "load_tokenizer": "tokenize.tokenizer",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'dataset.load')}"), name)
