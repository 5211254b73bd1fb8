"""A copy of the run folder beside the checkpoints, from which any host can go on with the run."""

import contextlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

from meshloom.core import api
from meshloom.core.checkpoint import own_files
from meshloom.core.checkpoint.run_folder import RunFolder, parse_facts
from meshloom.core.checkpoint.storage import Storage, open_storage
from meshloom.core.utils.console import log
from meshloom.core.utils.files import write_atomically, writing

MIRROR = "run-folder"
_EXPORTED = f"{MIRROR}/.export.json"
_OF_THIS_DISK = ("exported_step", "lost_step", "recipe", "output", "pinned", "pinned_for")
"""The facts that describe files which are not restored."""
_READ_FIRST = ("config.json", "adapter_config.json")


@dataclass(frozen=True)
class Mirror:
    """The copy of `folder` at a `checkpoint.url`. Only the main rank uses it."""

    folder: RunFolder
    url: str

    @classmethod
    def of(cls, folder: RunFolder, url: str | None) -> Self | None:
        """None without a url, and for a run that goes on in the copy itself."""
        if not url or Path(url, MIRROR).resolve() == folder.path.resolve():
            return None
        return cls(folder, url)

    @cached_property
    def _storage(self) -> Storage:
        return open_storage(self.url)

    @property
    def _growing(self) -> tuple[Path, ...]:
        folder = self.folder
        return folder.metrics, folder.spikes, folder.rollouts, folder.classification

    def facts(self) -> dict[str, Any]:
        """The content of the copy's run.json; empty if there is none."""
        content = self._get(f"{MIRROR}/run.json")
        return {} if content is None else parse_facts(content, f"{self.url}/{MIRROR}/run.json")

    def restore(self, step: int, made_of: list[str]) -> None:
        """Take the run's record from the copy, if another host has led the run since this one.

        `step` is the newest checkpoint's. Without one, the copy is this run's only if it has the
        same `id_of`, `made_of`.
        """
        theirs, ours = self.facts(), self.folder.facts()
        if not theirs or _start(theirs) == _start(ours):
            return
        if ours.get("checkpoints", self.url) != self.url and ours.get("saved_step", 0) >= step:
            return  # the checkpoint was brought from this folder's place, and the copy is older
        if not (step or theirs.get("id_of") == made_of):
            return
        with writing(self.folder.path):
            if ours.get("id") != theirs.get("id"):
                self.folder.keep_earlier_run()
                if ours.get("exported_step") and self.folder.export.exists():
                    own_files.keep_aside(self.folder.export)
                self.folder.note(exported_step=0, lost_step=0)
            self.folder.note(checkpoints=self.url)  # first, in case this is cut short
            for path in (*self._growing, self.folder.references):
                if (content := self._get(f"{MIRROR}/{path.name}")) is not None:
                    write_atomically(path, content)
        self.folder.note(**{key: theirs[key] for key in theirs if key not in _OF_THIS_DISK})
        log.info("Took the run's metrics from %s.", self.url)

    def update(self, *, is_start: bool = False) -> None:
        """Call this before a checkpoint is committed, so that none is ahead of the copy."""
        constant = (self.folder.recipe, self.folder.references) if is_start else ()
        with writing(self.url):
            for path in (*constant, *self._growing, self.folder.path / "run.json"):
                if path.exists():
                    self._storage.put(f"{MIRROR}/{path.name}", path.read_bytes())
                elif is_start:  # it would be an earlier run's
                    self._delete(f"{MIRROR}/{path.name}")

    def update_export(self) -> None:
        """Replace the copy's export. The config comes last, so that only a whole one loads."""
        facts, export = self.folder.facts(), self.folder.export
        names = sorted(own_files.own_names(export), key=lambda name: (name in _READ_FIRST, name))
        wanted = [
            facts["id"],
            facts["exported_step"],
            *(own_files.digest(export / n) for n in names),
        ]
        before = json.loads(self._get(_EXPORTED) or "{}")
        if before.get("of") == wanted:
            return
        old = [name for name in before.get("files", []) if _is_inside(name)]
        run, step = before.get("of", wanted)[:2]
        with writing(self.url):
            if run != facts["id"] or step > facts["saved_step"]:
                self._keep_export(old, f"{MIRROR}/export-of-step-{step:d}")
            self._storage.put(_EXPORTED, json.dumps({"files": [*old, *names]}).encode())
            for name in dict.fromkeys(sorted(old, key=lambda name: name not in _READ_FIRST)):
                self._delete(f"{MIRROR}/export/{name}")
            for name in names:
                self._storage.upload(f"{MIRROR}/export/{name}", export / name)
            self._storage.put(_EXPORTED, json.dumps({"files": names, "of": wanted}).encode())
        log.info("Copied the export to %s", self._storage.locate(f"{MIRROR}/export"))

    def _keep_export(self, names: list[str], place: str) -> None:
        """Move away an export that no checkpoint can make again."""
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._storage.move(f"{MIRROR}/export/{name}", f"{place}/{name}")
        log.warning("The earlier export is kept as %s.", self._storage.locate(place))

    def _get(self, name: str) -> bytes | None:
        try:
            return self._storage.get(name)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise api.RunError(f"Cannot read {self._storage.locate(name)}: {error}") from error

    def _delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._storage.delete(name)


def _start(facts: dict[str, Any]) -> Any:
    return facts.get("start", {}).get("id")


def _is_inside(name: str) -> bool:
    return not (PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts)
