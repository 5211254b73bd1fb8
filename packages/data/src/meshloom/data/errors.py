"""The errors that this package raises for mistakes in users' input and for damaged data."""

from meshloom.data.urls import without_secrets


class DataError(Exception):
    """Something is wrong with the data or its options. The message names the cause and remedy."""

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))  # Other libraries' messages quote URLs too.


class OptionError(DataError, ValueError):
    """An argument or a saved state cannot be used."""


class SampleError(DataError, ValueError, TypeError):
    """A sample cannot be stored beside the ones before it."""


class WriteError(DataError, RuntimeError):
    """A write failed or was refused. Nothing was published."""


class NotFoundError(DataError, FileNotFoundError, ValueError):
    """A data set or one of its files does not exist."""


class UnreachableError(DataError):
    """A server did not answer, or answered with errors of its own, for as long as it was asked."""


class CorruptDataError(DataError):
    """Stored bytes are not the ones that were written."""
