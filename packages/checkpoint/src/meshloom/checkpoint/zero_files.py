"""Find and read the files of a ZeRO checkpoint, without DeepSpeed and without running them."""

import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from meshloom.core import api

_MAPPED_BYTES = 128 << 20
_OF_A_RANK = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_MODEL_PARALLEL = re.compile(r"mp_rank_(?!00)\d+_|^layer_\d+|expp_rank")


class _Inert:
    """Stands in for an object of DeepSpeed's, and only keeps its attributes."""

    def __init__(self, *_: object) -> None:
        pass


_STAND_INS: list[Any] = [
    (_Inert, f"deepspeed.{name}")
    for name in (
        "runtime.zero.config.ZeroStageEnum",
        "runtime.fp16.loss_scaler.LossScaler",
        "runtime.fp16.loss_scaler.DynamicLossScaler",
        "utils.tensor_fragment.fragment_address",
    )
]


def step_folder(folder: Path) -> Path | None:
    """The folder with the ranks' files: the one that the file `latest` names, or else this one."""
    if (latest := folder / "latest").is_file() and latest.stat().st_size < 256:
        name = latest.read_text("utf-8-sig", "replace").strip()
        if re.fullmatch(r"\w[\w.-]*", name):
            folder /= name
    return folder if any(folder.glob("*zero_pp_rank_*_states.pt")) else None


def optimizer_files(folder: Path) -> dict[int, Path]:
    """Each rank's file, for the ranks that have one."""
    names = sorted(path.name for path in folder.iterdir())
    if split := next(filter(_MODEL_PARALLEL.search, names), None):
        raise api.UserError(
            f"{folder} has {split}, so its model is split by tensor, pipeline or expert "
            "parallelism. Only ZeRO's own sharding is read: save the model whole."
        )
    matches = [match for name in names if (match := _OF_A_RANK.fullmatch(name))]
    if len({match[0].startswith("bf16_") for match in matches}) > 1:
        raise ValueError("it has the files of a run in bf16 and of another")
    return {int(match[1]): folder / match[0] for match in matches}


@dataclass(frozen=True)
class Stored:
    """Where a tensor is: its file, and the keys that lead to it there."""

    file: Path
    keys: tuple[str | int, ...]


class MappedFiles:
    """Torch files, mapped. They are mapped anew now and then, so their pages do not pile up."""

    def __init__(self) -> None:
        self._contents: dict[Path, Any] = {}
        self._bytes_read = 0

    def content(self, file: Path) -> Any:
        if file not in self._contents:
            self._contents[file] = _load(file)
        return self._contents[file]

    def tensor(self, place: Stored) -> torch.Tensor:
        """The tensor, of which nothing is read yet."""
        found = self.content(place.file)
        for key in place.keys:
            found = found[key]
        if not isinstance(found, torch.Tensor):
            raise TypeError(f"{place.keys[-1]!r} is no tensor")
        return found.detach()

    def read(self, place: Stored, start: int, into: torch.Tensor) -> None:
        """Fill `into` with the tensor's values from `start` on, as if it were flat."""
        into.copy_(self.tensor(place).reshape(-1)[start : start + len(into)])
        self._bytes_read += into.nbytes
        if self._bytes_read > _MAPPED_BYTES:
            self._contents, self._bytes_read = {}, 0


def _load(file: Path) -> Any:
    if not file.is_file():
        raise api.UserError(f"The ZeRO checkpoint lacks {file}. Copy it from the host that has it.")
    with torch.serialization.safe_globals(_STAND_INS):
        try:
            if not (foreign := torch.serialization.get_unsafe_globals_in_checkpoint(file)):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            foreign = ["an object"]
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            raise api.UserError(f"{file} is damaged ({cause}). Copy it again.") from None
    raise api.UserError(
        f"{file} holds {api.listing(sorted(foreign))}, which is no part of a ZeRO checkpoint, and "
        "loading that could run code. If you trust the file, convert it with its zero_to_fp32.py."
    )
