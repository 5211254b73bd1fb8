"""Reading MDS, WebDataset, Megatron and nanoGPT files, beside each format's own reader.

    pip install --no-deps -r ci/requirements-corpus-peers.txt
    python benchmarks/corpora.py TEXT_FILE [--scale 1.0]

Each format's own library writes the files. A read opens the data set and takes one shuffled epoch
in one process, from the page cache. Token ids end as int64 on both sides. meshloom's cache is
emptied before each read, so it counts the samples of the tar files each time. A rate is the best
of three. `ShardReader` takes 512 indices at a time, as training does, and the loader makes batches
of 64. One by one, `StreamingDataset` keeps a state to resume from after each sample.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset

from meshloom.data import ShardReader, StreamingDataLoader, StreamingDataset, TokensLoader

sys.path.pop(0)  # this folder's streaming.py would hide Mosaic's package
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import corpus_peers

BLOCK, PIECE = 1024, 1000
Reader = Callable[[], Iterable[Any]]


def pieces(text: str, count: int) -> Iterable[str]:
    return (text[at : at + PIECE] for at in np.arange(count) * 7919 % (len(text) - PIECE))


def order(count: int) -> list[int]:
    return np.random.default_rng(0).permutation(count).tolist()


def ours(location: Any, block_size: int | None = None, finish: Any = iter) -> list[Reader]:
    def by_index() -> Iterable[Any]:
        reader = ShardReader(location, block_size=block_size)
        indices = np.random.default_rng(0).permutation(len(reader))
        return chain.from_iterable(map(reader.read, np.array_split(indices, len(reader) // 512)))

    def streamed() -> StreamingDataset:
        blocks = TokensLoader(block_size) if block_size else None
        return StreamingDataset(location, item_loader=blocks, shuffle=True)

    def batched() -> Iterable[Any]:
        return chain.from_iterable(StreamingDataLoader(streamed(), batch_size=64, collate_fn=list))

    return [lambda read=read: finish(read()) for read in (by_index, batched, streamed)]


def mds(folder: Path, text: str, count: int) -> list[Reader]:
    mosaic, columns = corpus_peers.mosaic(), {"id": "int", "text": "str"}
    with mosaic.MDSWriter(out=str(folder), columns=columns, size_limit="8mb") as writer:
        for number, piece in enumerate(pieces(text, count)):
            writer.write({"id": number, "text": piece})

    def theirs() -> Iterable[Any]:  # faster than its StreamingDataset
        return map(mosaic.LocalDataset(str(folder)).get_item, order(count))

    return [*ours(folder), theirs]


def tars(folder: Path, text: str, count: int) -> list[Reader]:
    with webdataset.ShardWriter(str(folder / "%03d.tar"), maxcount=2000, verbose=0) as writer:
        for number, piece in enumerate(pieces(text, count // 4)):
            writer.write({"__key__": str(number), "txt": piece, "cls": number % 10})
    files = sorted(map(str, folder.iterdir()))
    return [*ours(folder), lambda: webdataset.WebDataset(files, shardshuffle=100).shuffle(1000)]


def megatron(folder: Path, text: str, count: int) -> list[Reader]:
    library, prefix = corpus_peers.megatron(), str(folder / "corpus")
    builder = library.IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for piece in pieces(text, count):
        builder.add_item(torch.frombuffer(bytearray(piece.encode()), dtype=torch.uint8))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")

    def theirs() -> Iterable[Any]:
        dataset = library.IndexedDataset(prefix)
        return (dataset[number].astype(np.int64) for number in order(count))

    return [*ours(prefix, finish=lambda rows: (row.astype(np.int64) for row in rows)), theirs]


def nanogpt(folder: Path, text: str, count: int) -> list[Reader]:
    ids = np.resize(np.frombuffer(text.encode(), np.uint8), count * BLOCK)
    ids.astype(np.uint16).tofile(file := folder / "train.bin")

    def theirs() -> Iterable[Any]:  # as its get_batch does, but without mapping for each batch
        data = np.memmap(file, np.uint16, "r")
        return (data[n * BLOCK : (n + 1) * BLOCK].astype(np.int64) for n in order(count))

    return [*ours(file, BLOCK), theirs]


def timed(read: Reader) -> tuple[int, float]:
    shutil.rmtree(os.environ["MESHLOOM_CACHE"], ignore_errors=True)
    start = time.perf_counter()
    count = sum(1 for _ in read())
    return count, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--scale", type=float, default=1.0)
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8")
    print("| Format | Its own reader, samples/s | ShardReader | Loader | One by one |")
    print("|---|---|---|---|---|")
    for prepare in (mds, tars, megatron, nanogpt):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MESHLOOM_CACHE"] = str(Path(scratch, "cache"))
            (folder := Path(scratch, "data")).mkdir()
            with contextlib.redirect_stdout(sys.stderr):
                readers = prepare(folder, text, int(60_000 * arguments.scale))
                rounds = [[timed(read) for read in readers] for _ in range(3)]
        (count,) = {count for results in rounds for count, _ in results}
        *rates, theirs = (count / min(s for _, s in side) for side in zip(*rounds, strict=True))
        ratios = " | ".join(f"{rate / theirs:.2f} times" for rate in rates)
        print(f"| {prepare.__name__} | {theirs:,.0f} | {ratios} |")


if __name__ == "__main__":
    main()
