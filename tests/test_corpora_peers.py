"""Corpora that their own libraries wrote read back as those libraries read them, and train."""

from decimal import Decimal

import corpus_peers
import numpy as np
import pytest
import torch
from PIL import Image

import support
from meshloom.data import DataError, ShardReader, verify

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(
        not corpus_peers.ARE_INSTALLED, reason="needs ci/requirements-corpus-peers.txt"
    ),
]

TEXTS = [f"Tide table {n}: " + "é" * (n % 7) for n in range(60)]


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.tolist()
    return type(value), value


def write_mds(folder):
    with corpus_peers.mosaic().MDSWriter(out=str(folder), columns={"text": "str"}) as writer:
        for text in TEXTS:
            writer.write({"text": text})
    return folder / "shard.00000.mds"


def write_tars(folder):
    import webdataset

    folder.mkdir()
    with webdataset.ShardWriter(str(folder / "part-%02d.tar"), maxcount=25, verbose=0) as writer:
        for n, text in enumerate(TEXTS):
            writer.write({"__key__": f"docs/{n}", "txt": text, "json": {"id": n}})
    return folder / "part-01.tar"


def write_megatron(folder, dtype=np.uint16):
    folder.mkdir()
    builder = corpus_peers.megatron().IndexedDatasetBuilder(str(folder / "sea.bin"), dtype)
    for text in TEXTS:
        builder.add_item(torch.tensor([*text.encode()]))
        builder.add_item(torch.tensor([256]))
        builder.end_document()
    builder.finalize(str(folder / "sea.idx"))
    return folder / "sea.bin"


def write_nanogpt(folder):
    folder.mkdir()
    np.uint16([n for text in TEXTS for n in (*text.encode(), 256)]).tofile(folder / "train.bin")
    return folder / "train.bin"


WRITERS = pytest.mark.parametrize("write", [write_mds, write_tars, write_megatron, write_nanogpt])


@pytest.mark.parametrize("compression", [None, "zstd:3", "gz", "bz2", "br", "snappy"])
def test_every_mds_encoding(tmp_path, compression):
    def sample(n):
        image = Image.new("RGB", (3, 2 + n), (n, 0, 9))
        values = {"bytes": bytes(n), "str": TEXTS[n], "int": -n, "json": [n, {"a": None}]}
        values |= {"uint8": np.uint8(n), "float16": np.float16(n / 4), "pkl": {n}}
        values |= {"str_int": 10**30 + n, "str_float": n / 3, "str_decimal": Decimal("1.10")}
        values |= {
            "ndarray": np.ones((300, n + 1), "f"),
            "ndarray:int32": np.arange(n + 1, dtype="i"),
        }
        values |= {"ndarray:uint16:2,2": np.full((2, 2), n, "H"), "jpeg_array": [jpeg, jpeg]}
        values |= dict.fromkeys(("pil", "jpeg", "png"), image)
        return values | {f"list[{kind}]": [image] * n for kind in ("pil", "jpeg", "png")}

    Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg")
    jpeg, folder = (tmp_path / "a.jpg").read_bytes(), tmp_path / "mds"
    options = {"columns": {key: key for key in sample(0)}, "hashes": ["sha1", "xxh64"]}
    for out, codec in ((folder, compression), (tmp_path / "plain", None)):
        mosaic = corpus_peers.mosaic()
        with mosaic.MDSWriter(
            out=str(out), compression=codec, size_limit=40_000, **options
        ) as writer:
            for n in range(9):
                writer.write(sample(n))
    theirs, ours = (
        mosaic.LocalDataset(str(tmp_path / "plain")),
        ShardReader(folder, allow_pickle=True),
    )
    assert len(ours.shard_rows) > 1
    assert comparable(list(ours)) == comparable([theirs[n] for n in range(9)])
    assert verify(folder).ok


def test_webdataset(tmp_path):
    import webdataset

    write_tars(tmp_path / "tars")
    pattern = str(tmp_path / "tars/part-{00..02}.tar")
    theirs = webdataset.WebDataset(pattern, shardshuffle=False)
    expected = [{key: sample[key] for key in ("__key__", "txt", "json")} for sample in theirs]
    assert list(ShardReader(pattern)) == expected
    assert len(expected) == len(TEXTS)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron(tmp_path, dtype):
    prefix = write_megatron(tmp_path / "data", dtype).with_suffix("")
    theirs = corpus_peers.megatron().IndexedDataset(str(prefix))
    assert comparable(list(ShardReader(prefix))) == comparable([theirs[n] for n in range(120)])


@WRITERS
def test_a_truncated_file_is_named(tmp_path, write):
    file = write(tmp_path / "data")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 | 1])
    with pytest.raises(DataError, match=file.name):
        list(ShardReader(tmp_path / "data", block_size=8 if file.suffix == ".bin" else None))


@WRITERS
@pytest.mark.distributed
def test_a_run_resumes_on_another_number_of_ranks(tmp_path, write):
    write(tmp_path / "data")
    keys = f"data={{train: {tmp_path / 'data'}, max_length: 32}}", "data.shuffle=true", *support.SGD
    unbroken = support.train(support.tiny_recipe(tmp_path / "a", *keys, "train.steps=4"))
    support.train(support.tiny_recipe(tmp_path / "b", *keys, "train.steps=2"), 2)
    resumed = support.train(support.tiny_recipe(tmp_path / "b", *keys, "train.steps=4"), 3)
    assert support.values_of(resumed) == pytest.approx(support.values_of(unbroken), rel=1e-5)
    support.assert_close(support.stored(resumed, 4), support.stored(unbroken, 4), 1e-5)
