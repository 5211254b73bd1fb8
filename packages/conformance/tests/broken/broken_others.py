"""Data sources, objectives, accelerators and checkpoint formats with one mistake each."""

import dataclasses
import itertools
import json
import os
import pickle
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from meshloom.checkpoint.huggingface import HuggingFace
from meshloom.core import api
from meshloom.core.builtin.cpu import Cpu
from meshloom.data.plugin.source import FileData


class _Rows:
    def __init__(self, source, seed):
        self._source, self._seed, self._reads = source, seed, itertools.count()
        self.fingerprint = source.fingerprint(seed)

    def __len__(self):
        return 30

    def read(self, epoch, start, stop):
        place = self._source.place
        seeds = ([self._seed, epoch, place(at, self._reads)] for at in range(start, stop))
        return [self._source.example(np.random.default_rng(s).integers(200, size=9)) for s in seeds]


class SoundData(api.DataSource):
    def fingerprint(self, seed):
        return str(seed)

    def place(self, position, reads):
        return position

    def example(self, ids):
        return api.Example(ids, ids)

    def build(self, context):
        tokenizer = SoundData.tokenizer(self, context)
        return api.PreparedData(_Rows(self, context.seed), None, tokenizer, False, 9, 199)

    def tokenizer(self, context):
        return FileData(train="unused").tokenizer(context)


class ShiftedLabels(SoundData):
    def example(self, ids):
        return api.Example(ids, np.append(ids[1:], api.IGNORE))


class Lists(SoundData):
    def example(self, ids):
        return api.Example(list(ids), list(ids))


class ShortLabels(SoundData):
    def example(self, ids):
        return api.Example(ids, ids[1:])


class WrongDocuments(SoundData):
    def example(self, ids):
        return api.Example(ids, ids, documents=(4, 4))


class LargeIds(SoundData):
    def example(self, ids):
        return api.Example(ids + 200, ids)


class NoLabels(SoundData):
    def example(self, ids):
        return api.Example(ids, np.full_like(ids, api.IGNORE))


class Cursor(SoundData):
    def place(self, position, reads):
        return next(reads)


class ConstantFingerprint(SoundData):
    def fingerprint(self, seed):
        return "same"


class OrderByProcess(SoundData):
    def place(self, position, reads):
        return position + os.getpid()


class RelativePath(SoundData):
    def place(self, position, reads):
        return position + sum(bytes(Path.cwd()))


class TwoTokenizers(SoundData):
    def tokenizer(self, context):
        class Larger(type(super().tokenizer(context))):
            vocab_size = 999

        own = super().tokenizer(context)
        own.__class__ = Larger
        return own


class MeanLoss(api.Objective):
    """A mean for each micro-batch, in place of a sum."""

    def build(self):
        return lambda found, batch: (found.cross_entropy() / max(found.label_count, 1), 1)


class MeanOverPairs(api.Objective):
    """The same for pairs, of which the smallest micro-batches hold one each."""

    pairs = True

    def build(self):
        def loss(found, batch):
            scores = found.log_probabilities()
            gaps = scores[1::2] - scores[0::2]
            return gaps.sum() / max(len(gaps), 1) * found.share, min(len(gaps), 1) * found.share

        return loss


class RecordsWithoutShare(api.Objective):
    recorded = ("documents",)

    def build(self):
        def loss(found, batch):
            found.record("documents", (found.document_labels() > 0).sum())
            return found.cross_entropy(), found.label_count

        return loss


class DividesByZero(api.Objective):
    def build(self):
        def loss(found, batch):
            return found.cross_entropy() / found.label_count * found.label_count, found.label_count

        return loss


class CountsTokens(api.Objective):
    """Its weight counts the padding that tensor ranks need, and each context rank's again."""

    def build(self):
        return lambda found, batch: (found.cross_entropy(), sum(batch.lengths))


class DetachedTerm(api.Objective):
    def build(self):
        return lambda found, batch: (
            found.cross_entropy() + found.cross_entropy().detach(),
            found.label_count,
        )


class MemoryInGigabytes(Cpu):
    def memory(self):
        return 80


class CurrentNotPeak(Cpu):
    def peak_memory(self):
        return 1 << 20


class Absent(Cpu):
    def count(self):
        return 0


class AveragesForSums(Cpu):
    def build(self, local_rank, local_world_size):
        for name in ("all_reduce", "reduce_scatter_single", "reduce_scatter_tensor"):
            if collective := getattr(dist, name, None):
                setattr(dist, name, _then_divided(collective, local_world_size))
        return super().build(local_rank, local_world_size)


def _then_divided(collective, ranks):
    def divided(*arguments, **options):
        collective(*arguments, **options)
        result = arguments[0] if arguments else options.get("output", options.get("tensor"))
        result /= ranks

    return divided


class RoundsItsProducts(Cpu):
    def build(self, local_rank, local_world_size):
        # In torch itself: the trainer would notice a wrong kernel, and leave it out.
        torch.Tensor.__matmul__ = lambda rows, matrix: torch.matmul(rows, matrix) * 1.2
        return super().build(local_rank, local_world_size)


class WrongPowers(Cpu):
    def build(self, local_rank, local_world_size):
        power = torch.Tensor.__pow__
        torch.Tensor.__pow__ = lambda x, n: power(x, 4 if n == 3 else n)
        return super().build(local_rank, local_world_size)


@dataclasses.dataclass
class _Stored:
    config: dict
    generation_config: dict
    tensors: dict
    identity: str

    def weights(self):
        return api.StoredWeights(self.tensors, self.identity)


class SoundFormat(api.CheckpointFormat):
    """Safetensors, and a file that marks the folder as its own."""

    def claims(self, source):
        return Path(source, type(self).__name__).is_file()

    def write(self, model, folder):
        HuggingFace().write(model, folder)
        (folder / type(self).__name__).write_text(json.dumps({"version": 1}))

    def build(self, source):
        found = HuggingFace().build(source)
        weights = found.weights()
        stored = _Stored(found.config, found.generation_config, weights.tensors, weights.identity)
        return dataclasses.replace(stored, **self.changes(source, stored))

    def changes(self, source, stored):
        return {}


class ClaimsTooMuch(SoundFormat):
    def claims(self, source):
        return source.endswith(".txt") or super().claims(source)


class WritesHalfPrecision(SoundFormat):
    def write(self, model, folder):
        super().write(dataclasses.replace(model, dtype=torch.float16), folder)


class ReadsFromTheStart(SoundFormat):
    def changes(self, source, stored):
        def lazy(tensor):
            return api.Computed(
                tensor.shape,
                lambda box: tensor.read(tuple(slice(0, s.stop - s.start) for s in box)),
            )

        return {"tensors": {key: lazy(tensor) for key, tensor in stored.tensors.items()}}


class IdentityOfThePath(SoundFormat):
    def changes(self, source, stored):
        return {"identity": source}


class ConstantIdentity(SoundFormat):
    def changes(self, source, stored):
        return {"identity": "same"}


class RawErrors(SoundFormat):
    def changes(self, source, stored):
        json.loads(Path(source, "RawErrors").read_text())
        return {}


class Unpickles(SoundFormat):
    def changes(self, source, stored):
        content = Path(source, "Unpickles").read_bytes()
        return {"config": pickle.loads(content)} if content.startswith(b"\x80") else {}
