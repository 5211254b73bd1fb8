"""The time and memory from opening a data set to its first batch, resumed at sample 10**9.

    python benchmarks/streaming_resume.py [SHARD_FOLDER]

The data set is the folder's shards (by default, 64 MB of small records), listed again and again in
a manifest until they hold 1.2 billion samples. Memory is the rise in a new process's resident set,
split into its own and the pages of the kernel's file cache that it has mapped. Linux only.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from meshloom.data import ShardWriter, StreamingDataLoader, StreamingDataset
from meshloom.data.format.manifest import INDEX, ShardManifest

POSITION = 10**9


def inflate(source: Path, folder: Path) -> int:
    manifest = ShardManifest.from_json(json.loads((source / INDEX).read_text()), str(source))
    for name in {shard.name for shard in manifest.shards}:
        (folder / name).symlink_to(source.absolute() / name)
    manifest.shards *= -(-12 * POSITION // (10 * sum(shard.rows for shard in manifest.shards)))
    (folder / INDEX).write_bytes(manifest.to_bytes())
    return len(manifest.shards)


def open_loader(folder: Path) -> StreamingDataLoader:
    return StreamingDataLoader(StreamingDataset(folder, shuffle=True), batch_size=64)


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure(folder: Path) -> None:
    state = json.loads((folder / "state.json").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    resident, mapped, began = megabytes("VmRSS"), megabytes("RssFile"), time.perf_counter()
    loader = open_loader(folder)
    loader.load_state_dict(state)
    opening = megabytes("VmHWM") - resident
    batches = iter(loader)
    next(batches)
    seconds, mapped = time.perf_counter() - began, megabytes("RssFile") - mapped
    own = max(opening, megabytes("VmRSS") - resident - mapped)
    if loader.state_dict()["position"] != POSITION + 64:
        raise SystemExit("the loader did not resume")
    print(f"first batch after {seconds:.3f} s; {own:.1f} MB own, {mapped:.1f} MB of mapped files")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard_folder", type=Path, nargs="?")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.shard_folder)
        return
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), args.shard_folder or Path(name, "source")
        if not args.shard_folder:
            with ShardWriter(source) as writer:
                for index in range(500_000):
                    writer.write({"id": index, "label": index % 10, "text": f"{index:>100}"})
        print(f"{inflate(source, folder):,} shards: ", end="", flush=True)
        loader = open_loader(folder)
        next(iter(loader))
        (folder / "state.json").write_text(
            json.dumps({**loader.state_dict(), "position": POSITION})
        )
        subprocess.run([sys.executable, __file__, folder, "--measure"], check=True)


if __name__ == "__main__":
    main()
