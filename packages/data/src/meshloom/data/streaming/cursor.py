"""A stream's position, and its form in a saved state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from meshloom.data.errors import OptionError

VERSION = 1


class Cursor(NamedTuple):
    """A place in the global order. Nothing in it depends on ranks or workers."""

    epoch: int = 0
    """From 1; 0 before the first."""
    position: int = 0
    finished: bool = False
    offset: int = 0
    """The positions of earlier epochs, for what carries on across epochs."""
    samples_per_step: int = 0
    """The global batch size when the run began, which gives "step" a lasting meaning."""
    iterables: Any = None
    """The states of sources that cannot seek."""

    @property
    def mid_epoch(self) -> bool:
        """Whether an epoch has begun and has samples left."""
        return self.epoch > 0 and not self.finished

    def to_state(self, fingerprint: str) -> dict[str, Any]:
        """Return a state of plain values."""
        return {"version": VERSION, "fingerprint": fingerprint, **self._asdict()}


def parse_state(state: Mapping[str, Any]) -> tuple[Cursor, str]:
    """Undo `Cursor.to_state`. An empty state is an unstarted one."""
    if not state:
        return Cursor(), ""
    if isinstance(state.get("version"), int) and state["version"] > VERSION:
        raise OptionError(
            f"This state has version {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade meshloom-data."
        )
    if {"version", "fingerprint", *Cursor._fields} - state.keys():
        raise OptionError(
            "This state was not saved by meshloom. LitData's states cannot be resumed, because "
            "its shuffle is another one. Leave the state out to start a new epoch."
        )
    cursor = Cursor(*(state[name] for name in Cursor._fields))
    counts = cursor.epoch, cursor.position, cursor.offset, cursor.samples_per_step
    if not all(isinstance(count, int) and count >= 0 for count in counts):
        raise OptionError("This state is damaged: its counts must be whole numbers, 0 or more.")
    return cursor, state["fingerprint"]
