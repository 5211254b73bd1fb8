"""MDS folders, WebDataset's tar files, and Megatron's and nanoGPT's token files.

The files here follow each format's description. The `full` suite reads the libraries' own.
"""

import bz2
import gzip
import hashlib
import io
import itertools
import json
import mmap
import pickle
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import zstandard
from PIL import Image

from meshloom.data import (
    DataError,
    ShardReader,
    ShardWriter,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
    verify,
)
from meshloom.data.reading import token_files
from meshloom.data.storage.client import connect
from meshloom.data.text import TextOptions, TextSource, load_data, load_tokenizer, prepare

END = 256
CODECS = {
    "zstd": zstandard.compress,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "br": lambda data: pa.compress(data, "brotli", asbytes=True),
}
SEQUENCES = [[(7 * n + i) % 256 for i in range(3 + n % 9)] for n in range(40)]
STREAM = [*itertools.chain(*SEQUENCES)]
TEXTS = [f"Tide table {n}: é" for n in range(24)]


def write_mds(folder, rows, encodings, sizes=None, codec=None, per_shard=8):
    """Each row is a list of encoded cells."""
    folder.mkdir(parents=True)
    sizes, shards = sizes or [None] * len(encodings), []
    for first in range(0, len(rows), per_shard):
        samples = [
            np.uint32([len(c) for c, s in zip(row, sizes, strict=True) if s is None]).tobytes()
            + b"".join(row)
            for row in rows[first : first + per_shard]
        ]
        bounds = np.cumsum([4 * len(samples) + 10, *map(len, samples)])
        content = np.uint32([len(samples), *bounds]).tobytes() + b"{}" + b"".join(samples)
        name = f"shard.{first // per_shard:05}.mds"
        hashes = {"sha1": hashlib.sha1(content).hexdigest()}
        raw, packed = {"basename": name, "bytes": len(content), "hashes": hashes}, None
        if codec:
            name, content = f"{name}.{codec}", CODECS[codec](content)
            packed = {"basename": name, "bytes": len(content), "hashes": {}}
        (folder / name).write_bytes(content)
        columns = {"names": [*encodings], "encodings": [*encodings.values()], "sizes": sizes}
        shard = {"format": "mds", "compression": codec, "samples": len(samples), "version": 2}
        shard |= {f"column_{key}": value for key, value in columns.items()}
        shards.append(shard | {"raw_data": raw, "zip_data": packed})
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": shards}))
    return folder


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_megatron(prefix, sequences=SEQUENCES, documents=None, dtype="uint16"):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    ids, lengths = np.array([*itertools.chain(*sequences)], dtype), np.int32([*map(len, sequences)])
    documents = np.int64(documents or range(len(sequences) + 1))
    code = {"uint16": 8, "int32": 4}[dtype]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(documents))
    offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * ids.itemsize
    prefix.with_suffix(".idx").write_bytes(
        head + b"".join(map(bytes, (lengths, offsets, documents)))
    )
    ids.tofile(prefix.with_suffix(".bin"))
    return prefix


def make(kind, folder):
    """Write a corpus. Return the options that read it, and its samples as plain values."""
    if kind == "mds":
        write_mds(folder, [[text.encode()] for text in TEXTS], {"text": "str"})
        return {}, [{"text": text} for text in TEXTS]
    if kind == "tars":
        for part in range(3):
            members = [(f"{n}.txt", TEXTS[n].encode()) for n in range(8 * part, 8 * part + 8)]
            write_tar(folder / f"part-{part:02}.tar", members)
        return {}, [{"__key__": str(n), "txt": text.encode()} for n, text in enumerate(TEXTS)]
    write_megatron(folder / "sea")
    if kind == "megatron":
        return {}, SEQUENCES
    (folder / "sea.idx").unlink()
    return {"item_loader": TokensLoader(7)}, np.reshape(STREAM[: 7 * 38], (38, 7)).tolist()


def plain(samples):
    return [sample.tolist() if isinstance(sample, np.ndarray) else sample for sample in samples]


def load(path, tokenizer="bytes", eval=None, **options):
    tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    train, held = ([TextSource(str(p), TextOptions(**options))] for p in (path, eval))
    return load_data(train, tokenizer, eval=held if eval else None, shuffle=False, workers=0)


def ids_of(examples):
    return [int(n) for example in examples for n in example.input_ids]


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(token_files, "SHARD_BYTES", 100)


KINDS = pytest.mark.parametrize("kind", ["mds", "tars", "megatron", "nanogpt"])


@KINDS
def test_samples_read_back_and_resume_on_other_ranks(kind, tmp_path):
    options, samples = make(kind, tmp_path / "data")
    assert (
        plain(pickle.loads(pickle.dumps(StreamingDataset(tmp_path / "data", **options)))) == samples
    )

    def steps(ranks, count, state):
        loaders = [
            StreamingDataLoader(
                StreamingDataset(tmp_path / "data", shuffle=True, drop_last=True, **options),
                batch_size=6 // ranks,
                collate_fn=list,
                data_parallel=(rank, ranks),
            )
            for rank in range(ranks)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        batches = itertools.islice(zip(*loaders, strict=True), count)
        seen = [sample for step in batches for batch in step for sample in plain(batch)]
        return seen, loaders[0].state_dict()

    unbroken, (first, state) = steps(1, 4, None)[0], steps(2, 1, None)
    assert first + steps(3, 3, state)[0] == unbroken != samples[:24]
    assert len(unbroken) == 24


@KINDS
def test_a_bucket_gives_the_same_samples_and_examples(kind, tmp_path, s3, monkeypatch):
    import boto3

    options, samples = make(kind, tmp_path / kind)
    client = boto3.client("s3", **s3.options)
    for file in (tmp_path / kind).iterdir():
        client.put_object(
            Bucket="bucket", Key=f"corpora/{kind}/{file.name}", Body=file.read_bytes()
        )
    url = f"s3://bucket/corpora/{kind}"
    assert plain(StreamingDataset(url, storage_options=s3.options, **options)) == samples
    monkeypatch.setattr("meshloom.data.storage.remote.connect", lambda u, _: connect(u, s3.options))
    remote, local = (load(place, max_length=16).train for place in (url, tmp_path / kind))
    assert (ids_of(remote), remote.fingerprint) == (ids_of(local), local.fingerprint)


@pytest.mark.parametrize(
    ("kind", "name", "kept"),
    [
        ("mds", "shard.00001.mds", -3),
        ("tars", "part-01.tar", 700),
        ("tars", "part-01.tar", 2048),  # between two members
        ("megatron", "sea.bin", -2),
        ("megatron", "sea.idx", -8),
        ("megatron", "sea.idx", 5),
        ("nanogpt", "sea.bin", -1),
    ],
)
def test_a_truncated_file_is_named(kind, name, kept, tmp_path):
    options, _ = make(kind, tmp_path / "data")
    (file := tmp_path / "data" / name).write_bytes(file.read_bytes()[:kept])
    with pytest.raises(DataError, match=name):
        list(StreamingDataset(tmp_path / "data", **options))
    with pytest.raises(DataError, match=name):
        list(load(tmp_path / "data").train)


def test_mds_values(tmp_path):
    image = Image.new("RGB", (2, 1), (1, 2, 3))
    image.save(file := io.BytesIO(), "PNG")
    png, array = file.getvalue(), np.int16([[1, -2, 3]])
    cells = {
        "int": struct.pack("<q", -5),
        "json": b'{"a": [1]}',
        "float32": struct.pack("<f", 1.5),
        "str_decimal": b"1.10",
        "ndarray": bytes([17, 2 << 2, 1, 3]) + array.tobytes(),
        "ndarray:int16:1,3": array.tobytes(),
        "pil": struct.pack("<3I", 2, 1, 3) + b"RGB" + image.tobytes(),
        "list[png]": struct.pack("<3I", 0, 1, len(png)) + png,
    }
    sizes = [8, None, 4, None, None, 6, None, None]
    folder = write_mds(tmp_path / "mds", [[*cells.values()]], {k: k for k in cells}, sizes)
    (sample,) = ShardReader(folder)
    assert [sample[key] for key in ("int", "json", "float32")] == [-5, {"a": [1]}, 1.5]
    assert str(sample["str_decimal"]) == "1.10"
    assert sample["ndarray"].tolist() == sample["ndarray:int16:1,3"].tolist() == array.tolist()
    assert sample["pil"].tobytes() == sample["list[png]"][0].tobytes() == image.tobytes()


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_mds(codec, tmp_path, flip):
    folder = write_mds(
        tmp_path / "mds", [[t.encode()] for t in TEXTS], {"text": "str"}, None, codec
    )
    assert [sample["text"] for sample in ShardReader(folder)] == TEXTS
    flip(folder / f"shard.00002.mds.{codec}", 30)
    (problem,) = verify(folder).problems
    assert "shard.00002" in problem


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"str"', '"pkl"', "allow_pickle"),
        ('"str"', '"mine"', "encoding 'mine'"),
        ('"str"', '"json"', "column 'text' cannot be decoded"),
        ('"mds"', '"csv"', "MDSWriter"),
        ('"shard.00000', '"../shard.00000', "outside the folder"),
        ('"samples": 8', '"samples": 7', "does not hold 7 samples"),
        ("[null]", "[3]", "do not add up"),
    ],
)
def test_an_mds_index_that_cannot_be_followed(old, new, message, tmp_path):
    make("mds", tmp_path / "mds")
    (index := tmp_path / "mds/index.json").write_text(index.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        list(ShardReader(tmp_path / "mds"))


@pytest.mark.parametrize(
    ("encoding", "cell"),
    [("json", b"[" * 100_000), ("pil", struct.pack("<3I", 60_000, 60_000, 3) + b"RGBabc")],
    ids=["deep", "huge"],
)
def test_an_mds_value_that_would_exhaust_memory(encoding, cell, tmp_path):
    with pytest.raises(DataError, match=r"cannot be decoded \((maximum recursion|too few bytes)"):
        list(ShardReader(write_mds(tmp_path / "mds", [[cell]], {"value": encoding})))


def test_mds_rows_are_trained_on_and_an_edit_is_noticed(tmp_path):
    rows = [[b"a" * 200_000 + b"b" + b"a" * 600_000]]
    folder = write_mds(tmp_path / "sets/train", rows, {"text": "str"})
    assert ids_of(load(folder).train) == [*rows[0][0], END]
    (file := folder / "shard.00000.mds").write_bytes(file.read_bytes().replace(b"aba", b"aca"))
    assert ord("c") in ids_of(load(folder).train)
    assert "sha1" in verify(folder).problems[0]
    with pytest.raises(DataError, match="index of MDS shards"):
        load(tmp_path / "sets")
    foundry = write_mds(tmp_path / "ids", [[np.int64([5, 6, 7]).tobytes()]], {"tokens": "bytes"})
    assert ids_of(load(foundry).train) == [5, 6, 7]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_tar_members_are_grouped_by_their_stem(format, tmp_path):
    key = f"{'folder.x/' * 14}é"
    members = [
        (f"{key}.seg.PNG", b"1"),
        (f"{key}.cls", b""),
        ("__meta__/a.txt", b""),
        ("b.txt", b"2"),
    ]
    path = write_tar(tmp_path / "a.tar.gz", [*members, ("README", b"")], format)
    expected = [{"__key__": key, "seg.png": b"1", "cls": b""}, {"__key__": "b", "txt": b"2"}]
    assert list(ShardReader(path)) == expected


def test_a_range_of_tars_on_a_web_server_and_their_stated_sizes(tmp_path, web):
    _, samples = make("tars", tmp_path / "tars")
    url = f"{web.url}/tars/part-{{01..02}}.tar"
    assert list(ShardReader(url)) == samples[8:]
    (tmp_path / "tars/sizes.json").write_text('{"part-00.tar": 9}')
    with pytest.raises(DataError, match=r"00.tar is damaged: it holds 8 .* of 9, as sizes.json"):
        list(ShardReader(tmp_path / "tars"))
    with pytest.raises(DataError, match=r"part-03\.tar"):
        ShardReader(tmp_path / "tars/part-{01..03}.tar")


def test_a_tar_that_is_not_one_archive_of_samples(tmp_path, flip):
    twice = write_tar(tmp_path / "twice.tar", [("a.txt", b"1"), ("a.txt", b"2")])
    one = write_tar(tmp_path / "one.tar", [("train.jsonl", b"{}")])
    (joined := tmp_path / "joined.tar").write_bytes(one.read_bytes() * 2)
    flip(flipped := write_tar(tmp_path / "flipped.tar", [("a.txt", b"1")]), 0)
    messages = "twice", "Unpack it", "data after its end", "header at byte 0"
    for path, message in zip((twice, one, joined, flipped), messages, strict=True):
        with pytest.raises(DataError, match=message):
            load(path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("0.jpg 1.txt 0.txt 1.jpg", "sample '0' do not follow each other.*--sort=name"),
        ("set/train.txt set/test.txt", "'set/test.txt'.*Unpack it"),
        ("0.md 0.txt", r"a\.tar:1: '0.txt' is a second 'text'"),
    ],
)
def test_a_tar_that_would_be_misread(names, message, tmp_path):
    with pytest.raises(DataError, match=message):
        load(write_tar(tmp_path / "a.tar", [(name, b"x") for name in names.split()]))


def test_only_the_samples_of_a_folder_of_tars_are_trained_on(tmp_path):
    members = [("README.md", b"no"), ("./0.txt", b"a"), ("./0.json", b'{"text": "0.txt"}')]
    write_tar(tmp_path / "tars/a.tar", [*members, ("1.txt", b"b"), ("./0.txt", b"c")])
    expected = [97, END, 98, END, 99, END]
    assert ids_of(load(tmp_path / "tars").train) == expected
    (tmp_path / "tars/sizes.json").write_text('{"a.tar": 4}')
    assert ids_of(load(tmp_path / "tars").train) == expected


def test_tar_samples_give_the_examples_of_the_same_rows(tmp_path):
    rows = [{"prompt": f"Ask {n}", "response": "Tell"} for n in range(2)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    members = [("0.json", json.dumps(rows[0]).encode()), ("1.json", b"{")]
    members += [(f"2.{column}.txt", text.encode()) for column, text in rows[1].items()]
    data = load(write_tar(tmp_path / "rows.tar", members), malformed="skip")
    assert ids_of(data.train) == ids_of(load(tmp_path / "rows.jsonl").train)
    assert "'1.json' cannot be read" in " ".join(data.notes)
    np.save(file := io.BytesIO(), np.int32([4, 5, 6]))
    assert ids_of(load(write_tar(tmp_path / "ids.tar", [("0.npy", file.getvalue())])).train) == [
        4,
        5,
        6,
    ]


@pytest.mark.parametrize("name", ["sea", "sea.bin", "sea.idx", "*.bin", "."])
def test_megatrons_documents_do_not_see_each_other(name, tmp_path):
    write_megatron(
        tmp_path / "data/sea", [[1, 2], [3], [4, 5, 6, 7], [8, 9, 10]], [0, 2, 3, 4], "int32"
    )
    first, second = load(tmp_path / "data" / name, max_length=6).train
    assert (first.labels.tolist(), first.documents) == ([1, 2, 3, -100, 5, 6], (3, 3))
    assert (second.labels.tolist(), second.documents) == ([7, -100, 9, 10], (1, 3))
    assert second.origin == f"{tmp_path}/data/sea.bin:2"
    joined = load(tmp_path / "data" / name, attend_across_documents=True).train
    assert [example.labels.tolist() for example in joined] == [[*range(1, 11)]]


def test_an_index_that_disagrees_with_itself_or_lacks_its_ids(tmp_path, flip):
    flip(write_megatron(tmp_path / "data/sea").with_suffix(".idx"), 34 + 4 * 20)
    (problem,) = verify(tmp_path / "data").problems
    assert "sea.idx disagree" in problem
    write_megatron(tmp_path / "data/land").with_suffix(".bin").unlink()
    with pytest.raises(DataError, match=r"land\.idx has no land\.bin"):
        load(tmp_path / "data")


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64", "llm.c"])
def test_flat_ids_show_their_width(dtype, tmp_path):
    ids = [*STREAM[:20], END, *STREAM[20:]]
    head = np.int32([20240520, 1, len(ids), *[0] * 253]).tobytes() * (dtype == "llm.c")
    (folder := tmp_path / "data").mkdir()
    (folder / "train.bin").write_bytes(head + np.array(ids, "uint16" if head else dtype).tobytes())
    np.uint16([50, 60, 70]).tofile(folder / "val.bin")
    data = load(folder, eval=folder, max_length=32)
    assert (ids_of(data.train), ids_of(data.eval)) == (ids, [50, 60, 70])
    assert next(iter(data.train)).documents == (21, 11)


def test_flat_ids_whose_width_is_open_name_the_setting(tmp_path):
    np.uint16(STREAM).tofile(narrow := tmp_path / "narrow.bin")
    (large := load_tokenizer("bytes")).__dict__["vocab_size"] = 70_000
    with pytest.raises(DataError, match=r"too narrow.*data\.token_dtype"):
        load(narrow, large)
    assert ids_of(load(narrow, large, token_dtype="uint16").train) == STREAM
    np.uint8(STREAM).tofile(single := tmp_path / "single.bin")
    with pytest.raises(DataError, match=r"outside the tokenizer's.*data\.token_dtype"):
        load(single)
    assert ids_of(load(single, token_dtype="uint8").train) == STREAM
    with pytest.raises(DataError, match="TokensLoader"):
        StreamingDataset(narrow)
    with pytest.raises(DataError, match="Train on it as it is"):
        prepare(TextSource(str(narrow)), large, tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_rows_in_a_bin_file_are_still_rows(encoding, tmp_path):
    (tmp_path / "rows.bin").write_text('{"text": "ab"}\n', encoding)
    assert ids_of(load(tmp_path / "rows.bin").train) == [97, 98, END]


def test_numpys_header_is_not_read_as_ids(tmp_path):
    with (tmp_path / "train.bin").open("wb") as file:
        np.save(file, np.uint32(STREAM))
    with pytest.raises(DataError, match="does not look like token ids"):
        ShardReader(tmp_path / "train.bin", block_size=4)


def test_a_shard_folder_in_a_bucket_may_be_named_like_a_token_file(s3, monkeypatch):
    url = "s3://bucket/corpora/rows.bin"
    with ShardWriter(url, storage_options=s3.options) as writer:
        writer.write("ab")
    assert list(ShardReader(url, storage_options=s3.options)) == ["ab"]
    monkeypatch.setattr("meshloom.data.storage.remote.connect", lambda u, _: connect(u, s3.options))
    assert ids_of(load(url).train) == [97, 98, END]


def test_a_token_file_is_mapped_and_nothing_is_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "SHARD_BYTES", 1 << 21)
    monkeypatch.setenv("MESHLOOM_CACHE", str(tmp_path / "cache"))
    (ids := np.arange(3 << 20).astype(np.uint16) % 251 + 1).tofile(tmp_path / "train.bin")
    train = load(tmp_path / "train.bin", max_length=1000).train
    assert ids_of(train.read(0, 1047, 1050)) == ids[1_047_000:1_050_000].tolist()
    shard = train.parts[0].corpus.reader.pool.use(1, lambda shard: shard)
    assert isinstance(shard._ids.base.obj, mmap.mmap)
    assert not (tmp_path / "cache").exists()
