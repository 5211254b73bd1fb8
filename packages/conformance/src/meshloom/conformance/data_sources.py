"""The checks of a data source."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from meshloom.conformance.checks import CheckRequest, require
from meshloom.conformance.ranks import run_on_ranks
from meshloom.conformance.trials import Scratch, Trials, standard_model
from meshloom.core import api

_EXAMPLES = 256
_CONTEXT = api.DataContext("bytes", show_progress=False)


def checks(request: CheckRequest) -> dict[str, Callable[[], str]]:
    source = _Source(request)
    source.refuse_wrong_options()
    return {
        "examples": source.examples,
        "random_access": source.random_access,
        "fingerprint": source.fingerprint,
        "same_on_every_rank": source.same_on_every_rank,
        "anchored": source.anchored,
        "tokenizer": source.tokenizer,
        "training": source.training,
    }


def _parse(section: Mapping[str, Any]) -> api.DataSource:
    return api.workbench().recipe({"model": {"family": "unused"}, "data": section}, ()).data


def _digests(examples: Iterable[api.Example]) -> list[str]:
    rows = (
        (e.input_ids.tolist(), e.labels.tolist(), list(map(int, e.documents))) for e in examples
    )
    return [hashlib.sha256(repr(row).encode()).hexdigest() for row in rows]


def _content(data: api.Examples) -> list[str]:
    """The start of the first two epochs."""
    count = min(len(data), _EXAMPLES)
    return _digests([*data.read(0, 0, count), *data.read(1, 0, count)])


def _built_here(device: object, section: Mapping[str, Any]) -> tuple[str, list[str]]:
    data = _parse(section).build(_CONTEXT).train
    return data.fingerprint, _content(data)


class _Source(Scratch):
    def __init__(self, request: CheckRequest) -> None:
        self._request = request
        self._source = _parse({**request.options, "type": request.name})

    @cached_property
    def _data(self) -> api.PreparedData:
        return self._source.build(_CONTEXT)

    def refuse_wrong_options(self) -> None:
        """A missing file is the user's mistake. Any other error is left for the checks to show."""
        try:
            self._data  # noqa: B018
        except api.UserError:
            raise
        except Exception:
            return

    @property
    def _stored(self) -> dict[str, Any]:
        """The section as a run stores it."""
        return self._source.anchored().model_dump(mode="json", by_alias=True)

    def examples(self) -> str:
        """Each is well formed, and within the bounds that the source gives."""
        data, seen = self._data, 0
        for part in (data.train, *([data.eval] if data.eval is not None else [])):
            require(len(part), "A data set is empty.")
            for example in part.read(0, 0, min(len(part), _EXAMPLES)):
                fault = _fault(example, data, self._source.max_length)
                require(not fault, f"{example.origin or f'Example {seen}'} {fault}.")
                seen += 1
        return f"{seen} are well formed"

    def random_access(self) -> str:
        """A position gives the same example whatever was read before, as resuming needs."""
        count = min(len(self._data.train), _EXAMPLES)
        whole, fresh = _content(self._data.train), self._source.build(_CONTEXT).train
        require(len(whole) == 2 * count, f"read() gives {len(whole)} examples for {2 * count}.")
        for epoch in (1, 0):
            for start in reversed(range(0, count, 3)):
                stop = min(start + 3, count)
                same = (
                    _digests(fresh.read(epoch, start, stop)) == whole[epoch * count :][start:stop]
                )
                require(same, f"read({epoch}, {start}, {stop}) differs from a read in order.")
        return f"{count} positions in 2 epochs"

    def fingerprint(self) -> str:
        """It is the same for the same data, and another for another order."""
        data, again = self._data.train, self._source.build(_CONTEXT).train
        require(again.fingerprint == data.fingerprint, "The same data has another fingerprint.")
        other = self._source.build(dataclasses.replace(_CONTEXT, seed=1)).train
        is_same = _content(other) == _content(data)
        changed = other.fingerprint != data.fingerprint
        require(is_same or changed, "Another seed changes the order, and not the fingerprint.")
        return "follows the order" if changed else "stable"

    def same_on_every_rank(self) -> str:
        """Two ranks that build it at once get what this process got."""
        expected = self._data.train.fingerprint, _content(self._data.train)
        found = run_on_ranks(2, _built_here, self._stored)
        require(found == [expected] * 2, "Another process gets other examples or fingerprints.")
        return "on 2 ranks"

    def anchored(self) -> str:
        """What a run stores gives the same data from another working folder."""
        expected, stored = _content(self._data.train), self._stored
        with contextlib.chdir(self.folder):
            _, found = _built_here(None, stored)
        require(found == expected, "The stored section gives other examples.")
        return "from another folder"

    def tokenizer(self) -> str:
        """That of `tokenizer()` is the data's own, and exports can carry it."""
        alone, own = self._source.tokenizer(_CONTEXT), self._data.tokenizer
        facts = [
            (one.vocab_size, list(one.stop_ids), one.encode_prompt("A loom.", chat=False))
            for one in (alone, own)
        ]
        require(facts[0] == facts[1], f"tokenizer() gives {facts[0]}, and build() {facts[1]}.")
        text = own.decode(facts[1][2])
        require(text.strip() == "A loom.", f"'A loom.' comes back as {text!r}.")
        own.save(self.folder)
        require(any(self.folder.iterdir()), "save() writes nothing.")
        return f"{own.vocab_size:,} tokens"

    def training(self) -> str:
        """A run on it that stops and resumes is the unbroken run."""
        model = standard_model()
        model["config"]["vocab_size"] = max(self._data.largest_id + 1, 257)
        trials = Trials(self._request.accelerator, lambda: {"model": model, "data": self._stored})
        return trials.resume()


def _fault(example: api.Example, data: api.PreparedData, max_length: int) -> str | None:
    ids, labels = example.input_ids, example.labels
    if not all(isinstance(a, np.ndarray) and a.dtype.kind in "iu" for a in (ids, labels)):
        return "does not hold numpy arrays of integers"
    if ids.ndim != 1 or ids.shape != labels.shape or not 0 < len(ids) <= max_length:
        return f"has ids {ids.shape} and labels {labels.shape}, with max_length {max_length}"
    parts, trained = list(example.documents) or [len(ids)], labels[labels != api.IGNORE]
    if sum(parts) != len(ids) or not 0 < min(parts) <= max(parts) <= data.longest:
        return f"has parts {parts} in {len(ids)} tokens, where the longest is {data.longest}"
    if not all(0 <= int(token) <= data.largest_id for token in (*ids, *trained)):
        return f"has a token outside 0 to largest_id, {data.largest_id}"
    if (labels[1:] == api.IGNORE).all():
        return "has no label to predict"
    both = (labels[:-1] != api.IGNORE) & (ids[:-1] != ids[1:])
    if both.sum() > 3 and (labels[:-1] == ids[1:])[both].all():
        return "has shifted labels, which the trainer would shift again"
    return None
