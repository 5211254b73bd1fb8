"""Fetch a model's files from the Hugging Face Hub, through its cache."""

from pathlib import Path

from huggingface_hub import errors, hf_hub_download, list_repo_files, try_to_load_from_cache

from meshloom.core import api


class Repository:
    """A model on the Hub, `owner/name` or `owner/name@revision`.

    Every file comes from the commit that gave the first, even if the branch moves meanwhile.
    """

    def __init__(self, source: str) -> None:
        self._id, _, revision = source.partition("@")
        self._revision = revision or None

    def download(self, name: str) -> Path | None:
        """The local path of a file; None if the repository has no such file."""
        try:
            path = Path(hf_hub_download(self._id, name, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HFValidationError:
            raise api.UserError(
                f"The model {self._id!r} is neither a path that exists nor a Hub id (owner/name)."
            ) from None
        except errors.GatedRepoError:
            raise api.UserError(
                f"The model {self._id!r} is gated. Accept its licence, and run: hf auth login"
            ) from None
        except Exception as error:  # the client lets its HTTP library's errors through
            cached = try_to_load_from_cache(self._id, name, revision=self._revision)
            if not isinstance(cached, str | None):
                return None  # the cache remembers that there is no such file
            raise api.UserError(
                f"The model {self._id!r} is no folder here, and the Hub did not give its {name} "
                f"({_reason(error)}). Check the name, the network and, for a private model, the "
                "login."
            ) from None
        self._revision = path.parent.name  # the cache names a snapshot's folder by its commit
        return path

    def names(self) -> list[str]:
        """The repository's files; none if the Hub does not list them."""
        try:
            return sorted(list_repo_files(self._id, revision=self._revision))
        except Exception:  # the client lets its HTTP library's errors through
            return []


def _reason(error: BaseException) -> str:
    for cause in (error, error.__cause__):
        if response := getattr(cause, "response", None):
            return f"HTTP {response.status_code}"
    return (
        "unreachable, and not in its cache"
        if isinstance(error, errors.LocalEntryNotFoundError)
        else str(error)
    )
