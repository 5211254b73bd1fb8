"""Files as people save them give the clean file's examples, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import random
import tarfile
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zstandard

from meshloom.data.errors import DataError
from meshloom.data.text.limits import MAX_ROW_CHARS
from meshloom.data.text.options import TextOptions
from meshloom.data.text.readers import json_rows, workbook
from meshloom.data.text.readers.streams import FileStream

PAIRS = [("Où est le café?", "Là, à côté"), ('Say "hi"; twice', "hi\nhi"), ("6 * 7", "42")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CLEAN = [f"User:\n{question}§\nAssistant:\n⟦{answer}§⟧\n" for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("question", "answer"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def book(*sheets, formats=()):
    result = openpyxl.Workbook()
    result.remove(result.active)
    for number, rows in enumerate(sheets):
        sheet = result.create_sheet(f"Sheet {number}")
        for row in rows:
            sheet.append(row)
        for row, number_format in enumerate(formats, 2):
            sheet.cell(row, 2).number_format = number_format
    content = io.BytesIO()
    result.save(content)
    return content.getvalue()


def arrow(save, rows=ROWS):
    content = io.BytesIO()
    save(pa.Table.from_pylist(rows), content)
    return content.getvalue()


def as_stream(rows, sink):
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)


def archive():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        file.writestr("a.jsonl", LINES)
    return content.getvalue()


CSV, SHEET = table(), [("question", "answer"), *PAIRS]
SAME = {
    "clean.jsonl": LINES,
    "bom.jsonl": "\ufeff" + LINES.replace("\n", "\n\ufeff", 1),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "windows.jsonl": LINES.replace("\n", "\r\n").encode("cp1252"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\n  \n").rstrip(),
    "commas.jsonl": LINES.replace("}\n", "},\n"),
    "case.jsonl": LINES.replace('"question"', '" Question "').replace('"answer"', '"ANSWER"'),
    "number.jsonl": LINES.replace('"42"', "42"),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "two-arrays.json": json.dumps(ROWS[:1], indent=1) + json.dumps(ROWS[1:], indent=1),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "wrapped-in-a-line.json": json.dumps({"data": ROWS}),
    "no-suffix": LINES,
    "UPPER.JSONL.GZ": gzip.compress(LINES.encode()),
    "unnamed-gzip.jsonl": gzip.compress(LINES.encode("utf-16")),
    "frames.jsonl.zst": b"".join(zstandard.compress(f"{x}\n".encode()) for x in LINES.split("\n")),
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.csv": table(delimiter="\t").encode("utf-16"),
    "title.csv": "Export, March\nQuestion\n\n" + table(delimiter=";"),
    "padded-title.csv": "Question,\n,\n" + CSV + ",\n\n",
    "names.csv": table((" Question", "ANSWER ", "", ""), [(*pair, "", "") for pair in PAIRS]),
    "index.csv": table(("", "question", "answer"), [(i, *pair) for i, pair in enumerate(PAIRS)]),
    "spaces.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table(rows=[PAIRS[0], ("question", "answer"), *PAIRS[1:]]),
    "clean.tsv": table(delimiter="\t"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.parquet": arrow(pq.write_table),
    "packed.parquet.gz": gzip.compress(arrow(pq.write_table)),
    "file.arrow": arrow(pyarrow.feather.write_feather),
    "stream.arrow": arrow(as_stream),
    "clean.xlsx": book(SHEET),
    "misnamed.csv": book(SHEET),
    "title.xlsx": book([["My data"], [], *SHEET[:3], [], ("6 * 7", 42)]),
    "second-sheet.xlsx": book([["Read me"]], SHEET, []),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_examples_as_the_clean_file(name, write, texts):
    assert texts(write(name, SAME[name])) == CLEAN


GOOD = '{"question": "a", "answer": "b"}\n'
REFUSED = {
    "broken.jsonl": (GOOD + '\n{"question": "a", "ans\n', r"jsonl:3: .*not valid JSON.*=skip"),
    "twice.jsonl": (GOOD + '{"answer": 1, "answer": 2}', r":2: the key 'answer' occurs twice"),
    "scalar.jsonl": (GOOD + "7", ":2: the row is 7, not an object"),
    "digits.jsonl": ('{"text": ' + "9" * 9000 + "}", "thousands of digits"),
    "surrogate.jsonl": (GOOD + GOOD.replace("b", "\\ud83d"), ":2: .*not valid Unicode"),
    "mixed-encodings.jsonl": (LINES.encode() + b'{"prompt": "\xe9", "answer": 1}', ":4: .*Unicode"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 64 + "]" * 64 + "}", "limit of 64 levels"),
    "deeper.jsonl": ('{"text": ' + "[" * 10**6, "limit of 64 levels"),
    "deeper.json": ("[" * 10**6, "limit of 64 levels"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], r"json:13: the array is never closed"),
    "broken.json": (json.dumps(ROWS, indent=1).replace('"42"', "'42'"), r"json:12: .*not valid"),
    "more.json": (json.dumps(ROWS) + " x", "more text after the array"),
    "empty.jsonl": ("", "no rows"),
    "header.csv": ("question,answer\n", "no rows"),
    "wide.csv": (CSV + "one, two,three\n", r"csv:6: the row has 3 cells and the header 2"),
    "narrow.csv": (CSV + "one\n", r"csv:6: the row has 1 cells"),
    "quote.csv": (CSV + '"open,b\nc,d\n', r"csv:6: the quotes in lines 6 to 7"),
    "only-a-quote.csv": ('"open', r"csv:1: the quotes"),
    "same-names.csv": ("question,answer,Answer\na,b,c\n", "2 columns are named 'answer'"),
    "no-header.csv": ("a,b\nc,d\n", r"columns are 'a', 'b'.*data\.columns="),
    "russian.csv": ("question,answer\nПривет,Здравствуйте\n".encode("cp1251"), r"data\.encoding"),  # noqa: RUF001
    "binary.csv": (bytes(600), "is not text"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "cut short"),
    "cut.jsonl.zst": (zstandard.compress(LINES.encode())[:-3], "cut short"),
    "cut.parquet": (arrow(pq.write_table)[:-20], "damaged"),
    "cut.xlsx": (book(SHEET)[:-200], "damaged"),
    "rows.zip": (archive(), "zip archive"),
    "rows.tar.gz": (gzip.compress(tarfile.TarInfo("a.jsonl").tobuf()), "tar archive"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(20), "Save it as xlsx"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "what.dat": ("hello", r"data\.format"),
    "rows.txt": (LINES, r"data\.format=json"),
    "table.txt": (table(delimiter="\t").encode("utf-16"), r"data\.format=tsv"),
    "bad-byte.txt": ("é é é\nb\n".encode() + b"\xff", r"txt:3: .*not valid Unicode"),
    "blank.txt": (" \n", "the file is empty"),
    "error.xlsx": (book([*SHEET, ("a", "#DIV/0!")]), "xlsx:5: the cell B5 holds the error"),
    "two-sheets.xlsx": (book(SHEET, SHEET), r"'Sheet 0', 'Sheet 1'. Name one in data\.sheet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_message_that_names_the_cause(name, write, load):
    content, message = REFUSED[name]
    with pytest.raises(DataError, match=message):
        load(write(name, content))


def test_what_was_assumed_is_said(write, load):
    for name, note in [
        ("windows.csv", "read as Windows-1252"),
        ("title.csv", "header on line 4; 2 above it"),
        ("joined.csv", "Dropped 1 of 4 rows: a copy of the header"),
        ("second-sheet.xlsx", "only 'Sheet 1' was read"),
    ]:
        assert note in load(write(name, SAME[name])).notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "£5 or €6",
        "Ã© is how é looks when it is misread",
        "\x1b[31mred\x1b[0m café",
        "zero\0byte é",
        "zero\0byte " + "a" * 2**22 + "é",
        "+AGE- ~{<:Ky~}",
        '<meta charset="windows-1251">',
        '<meta charset="windows-1252"> café',
        *("a" * (4096 - cut) + "😀" for cut in (1, 2, 3)),
    ],
    ids=lambda text: ascii(text[-20:]),
)
def test_valid_utf8_is_read_as_utf8(text, write):
    stream = FileStream(Path(write("a.txt", text.encode())), "a.txt", TextOptions())
    with stream.text() as file:
        assert (file.read(), stream.notes) == (text, [])


def test_the_first_accent_may_come_late(write, texts):
    content = table(rows=[("x " * 500, "y")] * 20 + PAIRS).encode("cp1252")
    assert texts(write("late.csv", content))[-3:] == CLEAN


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("beside", ["", "é"])
def test_a_stray_byte_costs_only_its_row(is_first, beside, write, texts):
    row = b'{"question": "caf\xe9", "answer": "b%s"}\n' % beside.encode()
    content = row + LINES.encode() if is_first else LINES.encode() + row
    assert texts(write("stray.jsonl", content), malformed="skip") == CLEAN


def test_utf16_that_starts_with_another_script(write, texts):
    assert texts(write("a.txt", "😀上\n下".encode("utf-16"))) == ["⟦😀上\n下§⟧"]


def test_a_byte_order_mark_outranks_the_option(write, texts):
    assert texts(write("bom.csv", SAME["bom.csv"]), encoding="cp1251") == CLEAN


def test_options_settle_what_a_file_leaves_open(write, texts, load):
    russian = write("r.csv", REFUSED["russian.csv"][0])
    assert "Привет" in texts(russian, encoding="cp1251")[0]
    assert texts(write("t.txt", REFUSED["table.txt"][0]), format="tsv") == CLEAN
    assert texts(write("r.txt", LINES), format="text") == [f"⟦{LINES}§⟧"]
    sheets = write("b.xlsx", book(SHEET[:2], SHEET))
    assert texts(sheets, sheet="sheet 1") == CLEAN
    with pytest.raises(DataError, match="no sheet 'x'"):
        load(sheets, sheet="x")


def test_a_tsv_whose_quotes_are_text(write, texts):
    path = write("t.tsv", 'question\tanswer\n"Hi" she said\t5"\n"open\tb\n')
    assert [text.split("\n")[1] for text in texts(path)] == ['"Hi" she said§', '"open§']


def test_numbers_keep_their_spelling(write, texts):
    def answers(path):
        return [text.split("⟦")[1].removesuffix("§⟧\n") for text in texts(path)]

    written = ["3.50", "1e3", "0", "true"]
    lines = "".join(f'{{"question": "q", "answer": {value}}}\n' for value in written)
    assert answers(write("n.jsonl", lines)) == written
    cells = [0.1 + 0.2, 0.125, 7, -1234.5, True, datetime.date(2024, 2, 1), "a_x000D_\nb"]
    formats = ["General", "0%", "000", '"$"#,##0.00']
    sheet = book([SHEET[0], *(("q", cell) for cell in cells)], formats=formats)
    shown = ["0.3", "13%", "007", "-$1,234.50", "TRUE", "2024-02-01", "a\nb"]
    assert answers(write("n.xlsx", sheet)) == shown
    typed = [{"question": b"q", "answer": 42}]
    assert answers(write("n.parquet", arrow(pq.write_table, typed))) == ["42"]


def test_parquet_structs_lose_the_keys_of_other_rows(write, texts):
    def row(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": turns}

    rows = [row({"x": 1}), row({"y": "2"})] * 200
    assert texts(write("t.arrow", arrow(as_stream, rows))) == texts(write("t.jsonl", rows))


def test_an_array_is_cut_into_rows_wherever_the_reads_fall(write, load, monkeypatch):
    rng = random.Random(0)
    rows = [
        {"question": 'é\\"]}' * rng.randrange(1, 9), "answer": rng.choice([1.5e10, True, "x"])}
        for _ in range(60)
    ]
    expected = load(write("a.jsonl", rows)).train.fingerprint
    for size in (3, 7, 50):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        data = load(write("a.json", json.dumps(rows, indent=size)))
        assert data.train.fingerprint == expected
        assert [example.origin[-4:] for example in data.train][-1] == ":238"


def test_rows_past_the_size_limit(write, load, monkeypatch):
    huge = "x" * (MAX_ROW_CHARS + 1)
    files = {
        "big.jsonl": f'{GOOD}{{"text": "{huge}"}}\n{GOOD}',
        "big.json": f'[{{"text": "{huge}"}}]',
        "big.csv": f'text\n"open\n{huge}',
        "big.parquet": arrow(pq.write_table, [{"text": "a"}, {"text": huge}]),
    }
    for name, content in files.items():
        with pytest.raises(DataError, match=r"big\.\w+:[12]: .*limit of 16 Mi"):
            load(write(name, content))
    summary = load(write("big.jsonl", files["big.jsonl"]), malformed="skip").summary()
    assert (summary["kept"], summary["dropped"]) == (2, {"too_large": 1})
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", 100)
    with pytest.raises(DataError, match="unpacks past the limit"):
        load(write("big.xlsx", book(SHEET)))


def test_damaged_files_never_crash(write, load):
    rng = random.Random(0)
    for number in range(250):
        name = rng.choice(list(SAME))
        content = bytearray(SAME[name].encode() if isinstance(SAME[name], str) else SAME[name])
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(content))
            content[at : at + rng.randrange(3)] = rng.choice(
                [b"", b'"', b"\n", b"\0", b"[", b"\xff"]
            )
        try:
            summary = load(write(f"{number}/{name}", bytes(content))).summary()
        except DataError as error:
            message = str(error)
        else:
            message = name if summary["rows"] >= summary["kept"] > 0 else ""
        assert name in message


def test_parquet_columns_that_python_would_misread(texts, tmp_path):
    path, answers = tmp_path / "t.parquet", pa.array([0.1], pa.float32())
    pq.write_table(pa.table([["Q"], answers], names=["question", "answer"]), path)
    assert "⟦0.1§⟧" in texts(path)[0]
    pq.write_table(pa.table([["Q"], ["A"], ["B"]], names=["question", "answer", "answer"]), path)
    with pytest.raises(DataError, match="two columns are named 'answer'"):
        texts(path)
