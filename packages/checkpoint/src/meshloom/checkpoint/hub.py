"""Fetch a model's files from the Hugging Face Hub, through its cache."""

from pathlib import Path

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from meshloom.core import api


def download(repository: str, name: str) -> Path | None:
    """The local path of a repository's file; None if the repository has no such file."""
    try:
        return Path(hf_hub_download(repository, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError:
        raise api.UserError(
            f"The model {repository!r} is neither a path that exists nor a Hub id (owner/name)."
        ) from None
    except errors.GatedRepoError:
        raise api.UserError(
            f"The model {repository!r} is gated. Accept its licence, and run: hf auth login"
        ) from None
    except Exception as error:  # the client lets its HTTP library's errors through
        if not isinstance(try_to_load_from_cache(repository, name), str | None):
            return None  # the cache remembers that there is no such file
        raise api.UserError(
            f"The model {repository!r} is no folder here, and the Hub did not give its {name} "
            f"({_reason(error)}). Check the name, the network and, for a private model, the login."
        ) from None


def _reason(error: BaseException) -> str:
    for cause in (error, error.__cause__):
        if response := getattr(cause, "response", None):
            return f"HTTP {response.status_code}"
    return (
        "unreachable, and not in its cache"
        if isinstance(error, errors.LocalEntryNotFoundError)
        else str(error)
    )
