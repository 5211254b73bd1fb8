"""What is written reads back the same, or is refused when it is written."""

import datetime
import decimal
import fractions
import pickle
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from meshloom.data import DataError, ShardReader, ShardWriter, StreamingDataLoader, StreamingDataset


def picture(i, mode="RGB"):
    pixels = np.random.default_rng(i).integers(0, 255, (4 + i % 3, 5, 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def see_through(i):
    image = picture(i, "P")
    image.info["transparency"] = bytes(range(100)) if i % 2 else 3
    return image


COLLATABLE = {
    "int": lambda i: i - 2**62,
    "float": lambda i: i / 3,
    "bool": lambda i: i % 3 == 0,
    "str": lambda i: "é\0\ud800" * i,
    "bytes": lambda i: bytes([i, 0]) * i,
    "numpy scalar": lambda i: np.float32(i / 3),
    "array": lambda i: np.arange(6, dtype=np.int16).reshape(2, 3).T + i,
    "wide array": lambda i: np.arange(600.0) + i,
    "0-D array": lambda i: np.array(i),
    "tensor": lambda i: torch.full((2, 300), i / 7),
    "bfloat16": lambda i: torch.full((3,), i / 7, dtype=torch.bfloat16),
    "0-D tensor": lambda i: torch.tensor(i),
    "tuple": lambda i: (i, str(i), (np.full(2, i), b"x")),
    "list": lambda i: [i, str(i), [0.5, True]],
    "nested": lambda i: {"a": {"b": i, 7: (str(i), {"c": torch.ones(2) * i})}, "d": [i, i]},
}
OTHERS = {
    "ragged": lambda i: np.arange(i, dtype=np.uint16),
    "ragged 2-D": lambda i: torch.ones(i % 4, i % 3) * i,
    "shape by shard": lambda i: np.full(200 * (i // 5), i),
    "empty": lambda i: {"a": np.zeros((0, 3)), "b": "", "c": {}, "d": (), "e": []},
    "dates": lambda i: np.array([i], "datetime64[D]"),
    "nullable": lambda i: {"a": i if i % 3 else None, "b": None if i < 7 else np.arange(i)},
    "null, then nested": lambda i: {"a": {"x": i} if i else None},
    "images": lambda i: picture(i, ["RGB", "L", "P", "RGBA", "1"][i % 5]),
    "transparency": see_through,
    "lists of anything": lambda i: [
        *[{"$": i, (1, 2): {3}}, {"k": np.int8(i)}, torch.ones(i), np.ones((i, 2)), b"\n", 2**70],
        *[picture(i), (None, float("inf")), '{"$":', Path("a"), 1j, uuid.UUID(int=i)],
        *[datetime.date(2020, 1, i + 1), datetime.timedelta(i, 2), decimal.Decimal("1.10")],
    ][: 3 + i],
}


@pytest.mark.parametrize("compression", [None, "zstd:1"])
@pytest.mark.parametrize("name", [*COLLATABLE, *OTHERS])
def test_round_trip(name, compression, write, assert_same):
    samples = list(map({**COLLATABLE, **OTHERS}[name], range(23)))
    reader = ShardReader(write(samples, 5, compression=compression))
    assert_same(list(reader), samples)
    order = [*np.random.default_rng(0).permutation(23), 4, 4]
    assert_same(reader.read(order), [samples[i] for i in order])
    sent_to_a_worker = pickle.loads(pickle.dumps(reader._read_columns(order)[2:9]))
    assert_same(sent_to_a_worker.samples(), [samples[i] for i in order[2:9]])


@pytest.mark.parametrize("name", COLLATABLE)
def test_batches_equal_torchs_default_collate(name, write, assert_same):
    dataset = StreamingDataset(write(map(COLLATABLE[name], range(23)), 5), shuffle=True)
    samples = list(dataset)
    expected = [default_collate(samples[at : at + 4]) for at in range(0, 23, 4)]
    assert_same(list(StreamingDataLoader(dataset, batch_size=4)), expected)


def test_image_files_are_stored_undecoded_unless_changed(tmp_path, write, assert_same):
    Image.new("RGB", (400, 400), "red").save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as untouched, Image.open(tmp_path / "a.png") as changed:
        changed.thumbnail((4, 4))
        folder = write([untouched, changed])
        assert sum(path.stat().st_size for path in folder.iterdir()) < 10_000
        assert_same(list(ShardReader(folder)), [untouched, changed])


def test_a_field_of_jpegs_gives_tensors_as_in_litdata(tmp_path, write):
    picture(0).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as jpeg:
        found = list(ShardReader(write([jpeg, picture(1)])))
        for tensor, image in zip(found, [jpeg, picture(1)], strict=True):
            assert np.array_equal(tensor.permute(1, 2, 0), np.asarray(image))


def test_samples_are_copied_in_and_out(write):
    def reusing():
        buffer = np.zeros(400)
        for i in range(3):
            buffer[:] = i
            yield buffer

    reader = ShardReader(write(reusing()))
    reader[1][:] = 9
    assert [sample[0] for sample in reader] == [0, 1, 2]


def test_other_byte_order_and_key_order(write):
    samples = [{"a": np.array([1], ">i4"), "b": 2}, {"b": 4, "a": np.array([3], "<i4")}]
    assert [(s["a"][0], s["b"]) for s in ShardReader(write(samples))] == [(1, 2), (3, 4)]


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ({"x": 1}, {"x": "1"}, "field 'x' is str, but in earlier samples it is int"),
        ({"x": 1}, {"x": 1.5}, "field 'x' is float"),
        ({"x": 1}, {"x": True}, "field 'x' is bool"),
        ({"x": 1}, {"x": 2**63}, "field 'x' needs over 64 bits"),
        ({"x": np.ones(2)}, {"x": np.ones(2, "f4")}, "field 'x' is a 1-D float32 array"),
        ({"x": torch.ones(2)}, {"x": torch.ones(2, 1)}, "field 'x' is a 2-D float32 tensor"),
        ({"x": torch.ones(2)}, {"x": torch.ones(2).to_sparse()}, "field 'x' is a tensor that"),
        ({"x": {"y": 1}}, {"x": {"y": [1]}}, "field 'x.y' is list"),
        ({"x": 1}, {"x": 1, "y": 2}, r"keys \['x', 'y'\]"),
        ({"x": 1}, {"y": 1}, r"keys \['y'\]"),
        ((1, 2), (1, 2, 3), "a tuple of 3"),
        ({"x": []}, {"x": [lambda: 0]}, "field 'x' holds a function"),
    ],
)
def test_a_later_sample_of_another_type_is_named(first, later, message, write, tmp_path):
    with pytest.raises(DataError, match=f"Sample 12: .*{message}"):
        write([first] * 12 + [later], folder=tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_list_that_holds_itself_is_refused(write):
    loop = []
    loop.append(loop)
    with pytest.raises(DataError, match="nested too deeply"):
        write([loop])


def test_pickles_load_only_on_request(write):
    with pytest.warns(UserWarning, match="allow_pickle"):
        folder = write([{"x": fractions.Fraction(1, 3)}])
    with pytest.raises(DataError, match="allow_pickle=True"):
        StreamingDataset(folder)
    assert StreamingDataset(folder, allow_pickle=True)[0] == {"x": fractions.Fraction(1, 3)}


def test_a_manifest_that_hides_its_pickles_gains_nothing(write):
    from meshloom.data.format.manifest import ShardManifest, parse_index

    with pytest.warns(UserWarning, match="allow_pickle"):
        index = write([fractions.Fraction(1, 3)]) / "index.json"
    manifest = ShardManifest.from_json(parse_index(index.read_bytes(), ""), "")
    manifest.pickled = False
    index.write_bytes(manifest.to_bytes())
    with pytest.raises(DataError, match="allow_pickle=True"):
        ShardReader(index.parent)[0]


def test_columnar_batches_and_metadata(tmp_path, assert_same):
    ids = [np.arange(n, dtype=np.int32) for n in (3, 0, 5)]
    with ShardWriter(tmp_path, metadata={"a": 1}) as writer:
        writer.write_batch({"ids": ids, "line": np.arange(3), "name": list("xyz")})
        writer.metadata["rows"] = writer.rows
        with pytest.raises(DataError, match="equally long"):
            writer.write_batch({"ids": ids, "line": [1], "name": ["x"]})
    reader = ShardReader(tmp_path)
    assert_same(reader[-1], {"ids": ids[2], "line": 2, "name": "z"})
    assert (len(reader), reader.metadata, reader.read([])) == (3, {"a": 1, "rows": 3}, [])
    with pytest.raises(IndexError, match="Index 3 is out of range"):
        reader[3]
    with pytest.raises(DataError, match="closed"):
        writer.write({})
