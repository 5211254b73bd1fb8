"""What the first release prepared, and the runs that it began, stay usable. Never rewrite these."""

from pathlib import Path

import pytest

from meshloom.data import ShardReader
from meshloom.data.text import TextOptions, TextSource, load_data
from meshloom.data.text.dataset.corpus import TokenizedCorpus

PREPARED = Path(__file__).with_name("prepared1")
PAIRS = [{"prompt": f"Q{n}", "chosen": f"A{n}", "rejected": f"B{n}"} for n in range(5)]
TEXTS = [{"text": text} for text in ("abc", "defghijk", "lm")]


def test_prepared_pairs_open(load, texts):
    data = load(PREPARED / "pairs", pairs=True)
    assert texts(data) == [f"User:\nQ{n}§\nAssistant:\n⟦A{n}§⟧\n" for n in range(5)]
    rejected = next(iter(data.train)).extras["rejected"]["labels"]
    assert rejected[rejected != -100].tolist() == [*b"B0", 256]
    assert data.summary()["dropped"] == {"identical_pair": 1}
    assert any("has the labels of release 1" in note for note in data.notes)


def test_prepared_text_opens(texts):
    assert texts(PREPARED / "text") == ["⟦abc§⟧d⟦e⟧", "⟦fghijk⟧", "⟦§⟧l⟦m§⟧"]


def test_prepared_images_open():
    (example,) = TokenizedCorpus(ShardReader(PREPARED / "images"))
    (picture,) = example.extras["images"]
    assert (picture.size, picture.open().getpixel((0, 0))) == ((2, 1), (255, 0, 0))


@pytest.mark.parametrize("is_prepared", [True, False])
@pytest.mark.parametrize(
    ("weights", "fingerprint", "lines"),
    [
        ((None, None), "1678c5a19c17d67faba5bcfdeb7e535a", "p2 t1 p3 p4 p1 t2 p4 p3 p2 p1 t2 t1"),
        ((1, 3), "392c6a7b4e7768010481c9522cdc29f1", "p2 t1 t2 t2 t1 t1 p3 t2 t2 t1 t1 t2"),
    ],
)
def test_a_run_finds_its_examples_in_their_order(
    is_prepared, weights, fingerprint, lines, write, byte_tokenizer
):
    """A resume compares the fingerprint, also once a later release has tokenized the files anew."""
    paths = [write("pairs.jsonl", PAIRS), write("text.jsonl", TEXTS)]
    if is_prepared:
        paths = [str(PREPARED / name) for name in ("pairs", "text")]
    options = TextOptions(), TextOptions(max_length=6)
    data = load_data(
        list(map(TextSource, paths, options, weights)), byte_tokenizer, eval=0.2, seed=7
    )
    seen = [Path(e.origin).name for epoch in (0, 1) for e in data.train.read(epoch, 0, 9)]
    assert " ".join(name[0] + name[-1] for name in seen) == lines
    assert data.train.fingerprint == fingerprint
