"""Files on the Hugging Face Hub: hf://datasets/OWNER/NAME[@REVISION][/PATH or GLOB]."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

from meshloom.data.errors import DataError
from meshloom.data.text.readers.files import DataFile, Split, files_of_split

_URL = re.compile(
    r"hf://(?P<datasets>datasets/)?+(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)
_FORM = "hf://datasets/OWNER/NAME, optionally followed by @REVISION and /PATH"


def hub_files(url: str, split: Split, notes: list[str]) -> list[DataFile]:
    """Download the files that `url` means into the Hub client's cache."""
    match = _URL.fullmatch(url)
    if not match:
        raise DataError(f"Cannot understand {url}. Write {_FORM}.")
    repo, kind = match["repo"], "dataset" if match["datasets"] else "model"
    revision = match["revision"] and unquote(match["revision"])
    path = (match["path"] or "").strip("/")
    root = url[: match.start("path") - 1] if match["path"] is not None else url

    def download(name: str) -> DataFile:
        local = huggingface_hub.hf_hub_download(repo, name, repo_type=kind, revision=revision)
        return DataFile(f"{root}/{name}", Path(local))

    try:
        return [download(n) for n in _select(url, path, _list(repo, kind, revision), split, notes)]
    except DataError:
        raise
    except Exception as error:  # The client lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0][:200]
        raise DataError(
            f"Cannot download {url} ({cause}). Check the network and the name, which has the "
            f"form {_FORM}. For a private or gated data set, run `hf auth login`."
        ) from None


def _list(repo: str, kind: str, revision: str | None) -> list[str]:
    try:
        return huggingface_hub.list_repo_files(repo, repo_type=kind, revision=revision)
    except HfHubHTTPError:
        raise
    except Exception as offline:
        try:
            folder = huggingface_hub.snapshot_download(
                repo, repo_type=kind, revision=revision, local_files_only=True
            )
        except OSError:
            raise offline from None
        files = (file for file in Path(folder).rglob("*") if file.is_file())
        return [file.relative_to(folder).as_posix() for file in files]


def _select(url: str, path: str, names: list[str], split: Split, notes: list[str]) -> list[str]:
    if matches := sorted(name for name in names if name == path or fnmatchcase(name, path)):
        return matches
    prefix = f"{path}/" if path else ""
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    if not inside:
        raise DataError(f"{url} matches no file. The repository has {', '.join(names[:10])}.")
    chosen = files_of_split(url, inside, split, notes)
    subsets = sorted({name.partition("/")[0] for name in chosen if "/" in name})
    if not path and len(subsets) > 1:
        raise DataError(
            f"{url} has several subsets: {', '.join(subsets[:20])}. Name one, as in "
            f"{url.rstrip('/')}/{subsets[0]}, or list several in data.{split}."
        )
    return [prefix + name for name in chosen]
