"""Mosaic's and Megatron's readers and writers, without the rest of their packages.

They come from ci/requirements-corpus-peers.txt. A package's `__init__` would import torchvision
or CUDA code, so it is left out.
"""

import importlib
import importlib.util
import sys

NAMES = "streaming", "webdataset", "megatron"
ARE_INSTALLED = all(map(importlib.util.find_spec, NAMES))


def _within(name, *packages):
    for package in packages:
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(
                importlib.util.find_spec(package)
            )
    return importlib.import_module(name)


def mosaic():
    """It has `MDSWriter`, `LocalDataset` and `StreamingDataset`."""
    return _within("streaming.base", "streaming")


def megatron():
    """It has `IndexedDatasetBuilder` and `IndexedDataset`."""
    return _within("megatron.core.datasets.indexed_dataset", "megatron.core")
