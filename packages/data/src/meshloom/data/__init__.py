"""Streaming shards, readers for users' files and chat formatting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meshloom.data.errors import DataError

if TYPE_CHECKING:
    from meshloom.data.litdata_options import TokensLoader
    from meshloom.data.reading.reader import ShardReader
    from meshloom.data.reading.verify import Verification, verify
    from meshloom.data.storage.cleanup import cache_usage, clear_cache
    from meshloom.data.storage.files import fetch_file
    from meshloom.data.streaming.combined import CombinedStreamingDataset
    from meshloom.data.streaming.dataset import StreamingDataset, train_test_split
    from meshloom.data.streaming.loader import StreamingDataLoader
    from meshloom.data.streaming.parallel import ParallelStreamingDataset
    from meshloom.data.writing.cache import Cache
    from meshloom.data.writing.convert import convert
    from meshloom.data.writing.optimize import optimize
    from meshloom.data.writing.writer import ShardWriter

__all__ = [
    "Cache",
    "CombinedStreamingDataset",
    "DataError",
    "ParallelStreamingDataset",
    "ShardReader",
    "ShardWriter",
    "StreamingDataLoader",
    "StreamingDataset",
    "TokensLoader",
    "Verification",
    "cache_usage",
    "clear_cache",
    "convert",
    "fetch_file",
    "optimize",
    "train_test_split",
    "verify",
]

# Loaded on first use: the command line imports this package, and must not wait for torch.
_MODULES = {
    "Cache": "writing.cache",
    "CombinedStreamingDataset": "streaming.combined",
    "ParallelStreamingDataset": "streaming.parallel",
    "ShardReader": "reading.reader",
    "ShardWriter": "writing.writer",
    "StreamingDataLoader": "streaming.loader",
    "StreamingDataset": "streaming.dataset",
    "TokensLoader": "litdata_options",
    "Verification": "reading.verify",
    "cache_usage": "storage.cleanup",
    "clear_cache": "storage.cleanup",
    "convert": "writing.convert",
    "fetch_file": "storage.files",
    "optimize": "writing.optimize",
    "train_test_split": "streaming.dataset",
    "verify": "reading.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
