"""Streaming shards, readers for users' files and chat formatting.

The names in `__init__.pyi` load on first use, so that the command line does not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
