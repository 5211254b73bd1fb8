"""Where checkpoints are stored: the interface, and its implementation for a local folder."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from meshloom.core.api import listing
from meshloom.core.checkpoint import manifest
from meshloom.core.utils.files import write_atomically

Bytes = bytes | memoryview


class Storage(Protocol):
    """Holds checkpoints by name. One is invisible until `commit`, and whole after it.

    A missing file raises `FileNotFoundError`; any other failure another `OSError`.
    """

    def locate(self, checkpoint: str) -> str: ...

    def committed(self) -> list[str]: ...

    def write(self, checkpoint: str, name: str, chunks: Iterable[Bytes]) -> None:
        """Durably store a file of a checkpoint that is not committed yet."""

    def commit(self, checkpoint: str, content: bytes, files: Iterable[str]) -> None:
        """Write the manifest, which lists `files`, and publish."""

    def size(self, checkpoint: str, name: str) -> int: ...

    def read(self, checkpoint: str, name: str, start: int, into: memoryview) -> None: ...

    def files(self, checkpoint: str) -> list[str]:
        """The names of all that is in a committed checkpoint's folder."""

    def remove(self, checkpoint: str) -> None: ...

    def set_aside(self, checkpoint: str) -> None:
        """Free the name of a damaged checkpoint, and keep its files."""

    def sweep(self) -> None:
        """Remove what interrupted saves and removals left."""

    def put(self, name: str, content: bytes, *, exclusive: bool = False) -> None:
        """Store a small file beside the checkpoints. `exclusive` raises `FileExistsError`."""

    def upload(self, name: str, file: Path) -> None:
        """Store a file of any size beside the checkpoints."""

    def get(self, name: str) -> bytes: ...

    def move(self, name: str, new_name: str) -> None: ...

    def delete(self, name: str) -> None: ...


def open_storage(location: str) -> Storage:
    if "://" not in location:
        return LocalStorage(Path(location).expanduser())
    from meshloom.core.checkpoint.object_storage import ObjectStorage

    return ObjectStorage(location)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class LocalStorage:
    """Storage in a folder. A checkpoint is committed by renaming its own folder."""

    root: Path

    def locate(self, checkpoint: str) -> str:
        return str(self.root / checkpoint)

    def committed(self) -> list[str]:
        return [path.name for path in self.root.glob("[!.]*") if path.is_dir()]

    def _partial(self, checkpoint: str) -> Path:
        return self.root / f".{checkpoint}.partial"

    def write(self, checkpoint: str, name: str, chunks: Iterable[Bytes]) -> None:
        folder = self._partial(checkpoint)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def commit(self, checkpoint: str, content: bytes, files: Iterable[str]) -> None:
        if absent := [name for name in files if not (self._partial(checkpoint) / name).exists()]:
            raise OSError(
                f"the main rank cannot see {listing(absent)}; all hosts must share the run "
                "folder, or use object storage with checkpoint.url"
            )
        self.write(checkpoint, manifest.NAME, [content])
        sync_folder(self._partial(checkpoint))
        self._partial(checkpoint).rename(self.root / checkpoint)
        sync_folder(self.root)

    def _file(self, checkpoint: str, name: str) -> Path:
        folder = (self.root / checkpoint).resolve()
        if (path := (folder / name).resolve()).parent != folder:
            where = self.locate(checkpoint)
            raise manifest.DamagedCheckpointError(
                f"The checkpoint {where} is damaged: {name} links outside."
            )
        if not path.is_file():
            raise FileNotFoundError(path)
        return path

    def size(self, checkpoint: str, name: str) -> int:
        return self._file(checkpoint, name).stat().st_size

    def read(self, checkpoint: str, name: str, start: int, into: memoryview) -> None:
        with self._file(checkpoint, name).open("rb") as file:
            file.seek(start)
            if file.readinto(into) != into.nbytes:
                raise OSError(f"{file.name} has become shorter")

    def files(self, checkpoint: str) -> list[str]:
        return [path.name for path in (self.root / checkpoint).iterdir()]

    def remove(self, checkpoint: str) -> None:
        shutil.rmtree((self.root / checkpoint).rename(self._partial(checkpoint)))

    def set_aside(self, checkpoint: str) -> None:
        target = self.root / f"damaged-{checkpoint}"
        while target.exists():
            target = target.with_name(f"damaged-{target.name}")
        (self.root / checkpoint).rename(target)

    def sweep(self) -> None:
        for folder in self.root.glob(".step-*.partial"):
            shutil.rmtree(folder)

    def put(self, name: str, content: bytes, *, exclusive: bool = False) -> None:
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        if not exclusive:
            write_atomically(path, content)
            return
        with path.open("xb") as file:
            file.write(content)

    def upload(self, name: str, file: Path) -> None:
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as content:
            write_atomically(path, content)

    def get(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def move(self, name: str, new_name: str) -> None:
        (target := self.root / new_name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).replace(target)

    def delete(self, name: str) -> None:
        (self.root / name).unlink()
