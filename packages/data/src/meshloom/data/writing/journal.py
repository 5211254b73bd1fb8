"""The record of an `optimize` job's finished shards, from which a restart goes on."""

import json
from pathlib import Path

from meshloom.data.errors import DataError
from meshloom.data.format.manifest import ShardManifest
from meshloom.data.storage.store import LocalStore
from meshloom.data.writing.destination import Destination
from meshloom.data.writing.tasks import ShardProgress


class Journal:
    """A line for each shard, written once the shard is safe. It starts with what it finds."""

    def __init__(self, target: Destination) -> None:
        self._target, self._path = target, target.staging / "journal"
        self.entries: list[ShardProgress] = []
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        kept = []
        for line in lines:
            # A kill may have torn the last line. Whatever follows a bad one is done again.
            if not line.endswith(b"\n") or (entry := self._parse(line)) is None:
                break
            self.entries.append(entry)
            kept.append(line)
        with self._path.open("ab") as file:
            file.truncate(sum(map(len, kept)))

    def add(self, entry: ShardProgress) -> None:
        """Secure a shard and record it."""
        self._target.upload(entry.added.shards[0])
        self.entries.append(entry)
        line = json.dumps(entry._replace(added=json.loads(entry.added.to_bytes())))
        with self._path.open("a") as file:
            file.write(line + "\n")

    def _parse(self, line: bytes) -> ShardProgress | None:
        store = self._target.store
        try:
            task, index, skip, added, label = json.loads(line)
            manifest = ShardManifest.from_json(added, str(self._path))
            (shard,) = manifest.shards
            staged = Path(self._target.staging, shard.name).exists()
            holder = LocalStore(self._target.staging) if staged else store
            sound = holder.stat(shard.name).size == shard.size
        except (ValueError, DataError):
            return None
        return ShardProgress(task, index, skip, manifest, label) if sound else None
