"""The checks of a checkpoint format."""

import contextlib
import pickle
import shutil
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshloom.conformance.checks import CheckRequest, NotApplicable, require
from meshloom.conformance.compare import assert_identical
from meshloom.conformance.trials import Scratch
from meshloom.core import api

_CONFIG, _GENERATION = {"model_type": "sample", "hidden_size": 3}, {"eos_token_id": [2]}
_MOST_FILES = 16


def checks(request: CheckRequest) -> dict[str, Callable[[], str]]:
    """The option `source` is a small model in the format, for one that cannot write its own."""
    if request.options.keys() - {"source"}:
        raise api.UserError("A checkpoint format's only option is source=PATH.")
    source = request.options.get("source")
    if source is not None and not Path(str(source)).exists():
        raise api.UserError(f"{source} does not exist. Give a small model in this format.")
    subject = _Format(request.name, None if source is None else Path(str(source)).resolve())
    return {
        "claims": subject.claims,
        "round_trip": subject.round_trip,
        "partial_reads": subject.partial_reads,
        "identity": subject.identity,
        "damaged_files": subject.damaged_files,
        "runs_no_code": subject.runs_no_code,
    }


def _tensors(seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed.weight": (7, 3), "norm.weight": (3,), "experts.up": (2, 5, 3)}
    return {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}


def _whole(model: api.StoredModel) -> dict[str, Tensor]:
    return {key: tensor.whole() for key, tensor in model.weights().tensors.items()}


class _Payload:
    """Unpickling this creates a file."""

    def __init__(self, marker: Path) -> None:
        self._marker = marker

    def __reduce__(self) -> tuple[Any, ...]:
        return Path.touch, (self._marker,)


class _Format(Scratch):
    def __init__(self, name: str, given: Path | None) -> None:
        self._name, self._given = name, given
        self._format: api.CheckpointFormat
        self._format = api.workbench().load_plugin("checkpoint_formats", name)()

    def _written(self, seed: int, dtype: torch.dtype = torch.float32) -> Path:
        lazy = {k: api.Computed(tuple(t.shape), t.__getitem__) for k, t in _tensors(seed).items()}
        folder = self.folder / f"written-{len(list(self.folder.iterdir()))}"
        folder.mkdir()
        try:  # The limit is small enough to need several files.
            self._format.write(api.ModelExport(lazy, _CONFIG, _GENERATION, dtype, 128), folder)
        except NotImplementedError:
            hint = "" if self._given else ": give a small model as source=PATH"
            raise NotApplicable(f"it only reads{hint}") from None
        return folder

    @cached_property
    def _source(self) -> Path:
        return self._given or self._written(0)

    def claims(self) -> str:
        """It claims its own, and leaves alone what is not: the first to claim a source gets it."""
        (self.folder / "other").mkdir(exist_ok=True)
        (self.folder / "other" / "config.json").write_text("{}")
        (self.folder / "notes.txt").write_text("not a model")
        foreign = [self.folder / "notes.txt"]
        if self._name != "huggingface":  # which is offered only what the others leave
            foreign += [self.folder / "other", self.folder / "absent", Path("someone/some-model")]
        for source in foreign:
            require(not self._format.claims(str(source)), f"It claims {source}.")
        require(self._format.claims(str(self._source)), f"It does not claim {self._source}.")
        return f"its own, and none of {len(foreign)} others"

    def round_trip(self) -> str:
        for dtype in (torch.float32, torch.bfloat16):
            model = self._format.build(str(self._written(0, dtype)))
            found = _whole(model)
            assert_identical(found, {key: t.to(dtype) for key, t in _tensors(0).items()})
            require({t.dtype for t in found.values()} == {dtype}, f"{dtype} does not come back.")
            require(_CONFIG.items() <= model.config.items(), "The config does not come back.")
            require(model.generation_config == _GENERATION, "The generation config is lost.")
        return "tensors and configs, in float32 and bfloat16"

    def partial_reads(self) -> str:
        """Each rank reads only a box of each tensor."""
        tensors = self._format.build(str(self._source)).weights().tensors
        require(tensors, "It finds no tensor.")
        for key, tensor in tensors.items():
            whole = tensor.whole()
            require(whole.shape == tensor.shape, f"{key} is not of the shape that it declares.")
            box = tuple(slice(size // 3, size - size // 4) for size in tensor.shape)
            assert_identical({key: tensor.read(box)}, {key: whole[box]}, "parts that were read")
        return f"{len(tensors)} tensors"

    def identity(self) -> str:
        """It survives a move, so that runs resume, and changes with the weights."""

        def of(source: Path) -> str:
            return self._format.build(str(source)).weights().identity

        with self._copy() as moved:
            require(of(moved) == of(self._source), "A copy of the model has another identity.")
        with contextlib.suppress(NotApplicable):
            require(
                of(self._written(0)) != of(self._written(1)), "Other weights have the same one."
            )
            return "survives a move, and follows the weights"
        return "survives a move"

    def damaged_files(self) -> str:
        """A file that is cut short is the user's error, or one that the model does not need."""
        expected, refused = _whole(self._format.build(str(self._source))), 0
        for source, file in self._each_file():
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
            try:
                found = self._read(source)
            except api.UserError:
                refused += 1
            else:
                assert_identical(found, expected, f"tensors read with half of {file.name}")
        return f"{refused} refused with a message"

    def runs_no_code(self) -> str:
        """Each file in turn is a pickle that would create a file of the check's own."""
        marker, count = self.folder / "code-ran", 0
        for source, file in self._each_file():
            for save in (torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))):
                save(_Payload(marker), file)
                with contextlib.suppress(Exception):
                    self._read(source)
                require(not marker.exists(), f"Opening the model ran code from {file.name}.")
            count += 1
        return f"from none of {count} file(s)"

    def _read(self, source: Path) -> dict[str, Tensor]:
        model = self._format.build(str(source))
        dict(model.config), dict(model.generation_config)
        return _whole(model)

    @contextlib.contextmanager
    def _copy(self) -> Iterator[Path]:
        source, place = self._source, self.folder / "copy"
        place.mkdir()
        copy = shutil.copytree if source.is_dir() else shutil.copyfile
        try:
            yield Path(copy(source, place / source.name))
        finally:
            shutil.rmtree(place)

    def _each_file(self) -> Iterator[tuple[Path, Path]]:
        """A fresh copy of the source, and one of its files to spoil. The largest come first."""
        files = [f for f in [self._source, *self._source.rglob("*")] if f.is_file()]
        for file in sorted(files, key=lambda f: -f.stat().st_size)[:_MOST_FILES]:
            with self._copy() as source:
                yield source, source / file.relative_to(self._source)
