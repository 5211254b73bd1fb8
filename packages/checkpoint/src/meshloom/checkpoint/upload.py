"""Upload an export to the Hugging Face Hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from meshloom.checkpoint import files
from meshloom.core import api

_ADAPTER = "adapter_config.json"
_WEIGHTS = re.compile(
    r"(base/)?(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json"
)


class Upload:
    """An upload to one model repository. What can be checked beforehand is checked at once.

    The Hub keeps the large files that it has received, so a repeated upload sends only the rest.
    """

    def __init__(self, repository: str, public: bool) -> None:
        try:
            validate_repo_id(repository)
        except errors.HFValidationError:
            raise api.UserError("--push takes a repository's name, as OWNER/NAME.") from None
        if not (token := get_token()):
            raise api.UserError("--push needs a login. Run `hf auth login`, or set HF_TOKEN.")
        self._name, self._public = repository, public
        self._hub = HfApi(token=token)
        with self._explained():
            if "/" not in repository:
                self._name = f"{self._hub.whoami()['name']}/{repository}"
            if self._hub.repo_exists(self._name):
                self._check_visibility()

    def send(self, folder: Path) -> str:
        """Make one commit of the files in `folder`, and return the repository's URL."""
        paths = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        if _ADAPTER in paths:
            self._check_base(files.read_json(paths[_ADAPTER])["base_model_name_or_path"])
        with self._explained():
            url = self._hub.create_repo(self._name, private=not self._public, exist_ok=True)
            self._check_visibility()  # someone may have made it during the export
            # transformers would load an earlier export's weights in place of these.
            replaces_weights = any(map(_WEIGHTS.fullmatch, paths))
            earlier = self._hub.list_repo_files(self._name) if replaces_weights else []
            stale = [name for name in earlier if _WEIGHTS.fullmatch(name) and name not in paths]
            changes: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(name, path) for name, path in sorted(paths.items())),
                *map(CommitOperationDelete, stale),
            ]
            self._hub.create_commit(self._name, changes, commit_message="Upload with meshloom")
        return str(url)

    def _check_base(self, base: str) -> None:
        if base.lower() == self._name.lower():
            raise api.UserError(
                f"{self._name} is the adapter's base, and the upload would remove its weights. "
                "Choose another repository, or add --merge."
            )
        if Path(base).is_absolute():
            logging.getLogger("meshloom").warning(
                "The adapter names a folder of this machine as its base. With --merge, the upload "
                "loads anywhere."
            )

    def _check_visibility(self) -> None:
        is_private = self._hub.model_info(self._name).private
        if is_private and self._public:
            raise api.UserError(
                f"{self._name} exists and is private, and so is its history. Make it public in "
                "its settings on the Hub, or leave out --public."
            )
        if not (is_private or self._public):
            raise api.UserError(
                f"{self._name} exists and is public. Add --public, or choose another repository."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Report a failure without the client's own words, which may quote a signed URL."""
        try:
            yield
        except api.UserError:
            raise
        except errors.OfflineModeIsEnabled:
            raise api.UserError("--push needs the network. Unset HF_HUB_OFFLINE.") from None
        except Exception as error:  # the client lets its HTTP library's errors through
            responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
            status = next((r.status_code for r in responses if r is not None), None)
            if status in (401, 403):
                raise api.UserError(
                    f"The Hub does not let this login write to {self._name} (HTTP {status}). Run "
                    "`hf auth login` with a token that may write there."
                ) from None
            cause = f"HTTP {status}" if status else type(error.__cause__ or error).__name__
            raise api.RunError(
                f"The upload to {self._name} failed ({cause}). Run the same command again: it "
                "sends only what has not arrived."
            ) from None
