"""Base classes for data sets that are made of other data sets."""

from collections.abc import Iterable, Sequence
from typing import Any

from meshloom.data.errors import OptionError
from meshloom.data.order.sampler import RankSampler
from meshloom.data.order.topology import Topology
from meshloom.data.streaming.base import Stream, as_stream
from meshloom.data.streaming.cursor import Cursor
from meshloom.data.streaming.epoch_reader import EpochReader


class CompositeStream(Stream):
    """A stream made of other streams, to which it passes its settings."""

    def __init__(self, datasets: Sequence[Iterable[Any]], force_override_state_dict: bool) -> None:
        super().__init__(None, force_override_state_dict)
        if isinstance(datasets, Stream | str) or not (sources := list(datasets)):
            raise OptionError("datasets must be a list of one or more data sets.")
        self.datasets = sources
        self._streams = [as_stream(source) for source in sources]

    def set_shuffle(self, shuffle: bool) -> None:
        for stream in self._streams:
            stream.set_shuffle(shuffle)

    def set_drop_last(self, drop_last: bool) -> None:
        super().set_drop_last(drop_last)
        for stream in self._streams:
            stream.set_drop_last(drop_last)

    def set_epoch(self, current_epoch: int) -> None:
        super().set_epoch(current_epoch)
        for stream in self._streams:
            stream.set_epoch(current_epoch)

    def _rank_sampler(self, batch_size: int, topology: Topology | None = None) -> RankSampler:
        sampler = super()._rank_sampler(batch_size, topology)
        choices = [stream.drop_last for stream in self._streams if stream.drop_last is not None]
        if self.drop_last is None and choices:
            return RankSampler(sampler.topology, batch_size, any(choices))
        return sampler

    def _cursors(self, cursor: Cursor) -> list[Cursor]:
        """Return each source's part of a cursor."""
        states = dict(enumerate(cursor.iterables or []))
        return [cursor._replace(iterables=states.get(n)) for n in range(len(self._streams))]


class CompositeReader(EpochReader):
    """An `EpochReader` that reads through one reader for each source."""

    def __init__(self, readers: list[EpochReader]) -> None:
        self._readers = readers
        self.seekable = all(reader.seekable for reader in readers)
        self.rows_per_read = min(reader.rows_per_read for reader in readers)

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
