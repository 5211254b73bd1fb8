"""Mosaic's and Megatron's readers and writers, from ci/requirements-corpus-peers.txt."""

import importlib
import importlib.util
import sys

ARE_INSTALLED = all(map(importlib.util.find_spec, ("streaming", "webdataset", "megatron")))


def mosaic():
    """It has `MDSWriter` and `LocalDataset`. The package's `__init__` would import torchvision."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("streaming"))
    sys.modules.setdefault("streaming", package)
    return importlib.import_module("streaming.base")


def megatron():
    """It has `IndexedDatasetBuilder` and `IndexedDataset`."""
    return importlib.import_module("megatron.core.datasets.indexed_dataset")
