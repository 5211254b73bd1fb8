"""Reports this package's errors as core's."""

from collections.abc import Iterator
from contextlib import contextmanager

from meshloom.core import api
from meshloom.data.errors import DataError, UnreachableError
from meshloom.data.text.rows import RowError, printable

_TEXT_EXTRA = ("chardet", "huggingface_hub", "jinja2", "openpyxl", "tokenizers", "transformers")


@contextmanager
def as_user_errors() -> Iterator[None]:
    """Raise `UserError` for bad data, and for a missing package of the `text` extra.

    An outage is a `RunError` from a `ConnectionError`, after which a job may be restarted.
    """
    try:
        yield
    except UnreachableError as error:
        raise api.RunError(printable(str(error))) from ConnectionError()
    except DataError as error:
        raise api.UserError(printable(str(error))) from None
    except RowError as error:
        raise api.UserError(printable(f"Cannot use the text: {error.message}.")) from None
    except ModuleNotFoundError as error:
        if error.name not in _TEXT_EXTRA:
            raise
        raise api.UserError(
            f"Reading text needs {error.name}. Run: pip install 'meshloom-data[text]'"
        ) from None
