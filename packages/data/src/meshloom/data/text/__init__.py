"""Turns users' files into token ids and labels. Needs `meshloom-data[text]`.

Each folder imports only from those before it: `schema`; `readers` and `chat`; `tokenize`;
`dataset`. The names in `__init__.pyi` load on first use: validating a recipe imports this package.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
