"""Each shape of row, found from its columns, and what becomes of rows that cannot be used."""

import json

import numpy as np
import pytest

from meshloom.data.errors import DataError
from meshloom.data.text.readers import plain_text

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
PLAIN = "User:\nQ§\nAssistant:\n⟦A§⟧\n"
SYSTEM = "System:\nS§\n" + PLAIN
EARLIER = "User:\nq§\nAssistant:\na§\n"
OLD = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
OTHER = {"role": "assistant", "content": "B"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
PARTS = [{"type": "text", "text": ""}, {"type": "input_text", "text": "Q"}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [USER, REPLY], "prompt": "ignored", "id": 1}, PLAIN),
        ([USER, REPLY], PLAIN),
        ({"messages": json.dumps([USER, REPLY]), "tools": None}, PLAIN),
        ({"Messages": [{"Role": " USER", "Content": PARTS}, {**REPLY, "name": None}]}, PLAIN),
        ({"messages": [{"role": "developer", "content": "S"}, USER, REPLY], "system": "S"}, SYSTEM),
        ({"conversations": SHAREGPT, "system": "S"}, SYSTEM),
        ({"prompt": "Q", "completion": "A"}, PLAIN),
        ({"question": "Q", "answer": "A", "System Prompt": "S"}, SYSTEM),
        ({"input": "Q", "output": "A"}, PLAIN),
        ({"inputs": "Q", "targets": "A"}, PLAIN),
        ({"instruction": "Q", "input": "", "output": "A", "text": "ignored"}, PLAIN),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, PLAIN),
        ({"instruction": "Q", "context": "C", "response": "A"}, PLAIN.replace("Q", "Q\n\nC")),
        (
            {"instruction": "Q", "output": "A", "history": [["q", "a"]]},
            EARLIER.replace("a§", "⟦a§⟧") + PLAIN,
        ),
        ({"prompt": [*OLD, USER], "completion": [REPLY]}, EARLIER + PLAIN),
        ({"text": "raw", "url": "u", "timestamp": 1}, "⟦raw§⟧"),
    ],
)
def test_shapes(row, expected, write, texts):
    assert texts(write("rows.jsonl", [row, row]), pack=False) == [expected] * 2


@pytest.mark.parametrize(
    ("row", "context"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ""),
        ({"instruction": "Q", "input": "", "output": "x", "chosen": "A", "rejected": "B"}, ""),
        ({"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]}, ""),
        ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": OTHER}, ""),
        ({"prompt": "q", "chosen": [*OLD, USER, REPLY], "rejected": [*OLD, USER, OTHER]}, EARLIER),
        ({"chosen": [*OLD, USER, REPLY], "rejected": [*OLD, USER, OTHER]}, EARLIER),
    ],
)
def test_preference_pairs(row, context, write, load, texts):
    data = load(write("pairs.jsonl", [row]))
    assert texts(data) == [context + PLAIN]
    (example,) = data.train
    rejected = example.extras["rejected"]
    assert rejected["labels"][rejected["labels"] != -100].tolist() == [ord("B"), 256]
    assert rejected["input_ids"][:-3].tolist() == example.input_ids[:-3].tolist()


def test_a_pair_whose_answers_hold_a_question_keeps_its_prompt(write, texts):
    def pair(prompt, start):
        endings = {"chosen": REPLY, "rejected": {**REPLY, "content": "B"}}
        return {"prompt": prompt, **{key: [*start, last] for key, last in endings.items()}}

    system, first = {"role": "system", "content": "S"}, {"role": "user", "content": "First"}
    rows = [pair([first], [REPLY, USER]), pair([system, USER], [USER])]
    assert texts(write("pairs.jsonl", rows)) == [
        f"User:\nFirst§\nAssistant:\nA§\n{PLAIN}",
        f"System:\nS§\n{PLAIN}",
    ]


def test_messages_in_the_cells_of_a_table_are_not_taken_for_text(write, texts):
    def table(**cells):
        quoted = ('"' + cell.replace('"', '""') + '"' for cell in cells.values())
        return write("t.csv", f"{','.join(cells)}\n{','.join(quoted)}\n")

    asked, answer = json.dumps([USER]), json.dumps([REPLY])
    assert texts(table(prompt="Q", chosen=answer, rejected=answer)) == [PLAIN]
    assert texts(table(prompt=asked, completion=answer)) == [PLAIN]
    assert answer in texts(table(prompt="Write a chat", completion=answer))[0]
    assert texts(table(prompt="Q", chosen=repr([REPLY]), rejected=repr([REPLY]))) == [PLAIN]
    with pytest.raises(DataError, match="`chosen` is not valid JSON"):
        texts(table(prompt="Q", chosen=answer[:-1], rejected=answer))


def test_sharegpt_tool_use_is_openai_tool_use(write, texts):
    call, tool = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "parameters": {}}
    turns = [{"from": "function_call", "value": json.dumps(call)}]
    turns += [{"from": "observation", "value": {"y": 2}}]
    sharegpt = {"conversations": [SHAREGPT[0], *turns, SHAREGPT[1]], "tools": json.dumps([tool])}
    result = {"role": "tool", "content": '{"y": 2}'}
    modern = {"role": "assistant", "content": None, "tool_calls": [{"function": call}]}
    legacy = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x":1}'}}
    rows = [sharegpt, {"messages": [USER, legacy, result, REPLY], "functions": [tool]}]
    rows += [
        {
            "messages": [USER, modern, result, REPLY],
            "tools": [{"type": "function", "function": tool}],
        }
    ]
    (text,) = set(texts(write("tools.jsonl", rows)))
    assert f'⟦Call: {json.dumps(call)}§⟧\nTool:\n{{"y": 2}}§\nAssistant:\n⟦A§⟧' in text


def test_ready_token_ids(write, load):
    rows = [
        {"input_ids": [1, 2, 3], "text": "ignored"},
        {"input_ids": "[1, 2, 3]", "labels": [-100, -100, 3]},
        {"input_ids": [0, 1, 2, 3], "attention_mask": [0, 1, 1, 1], "loss_mask": [0, 0, 1, 0]},
        {"input_ids": [1, 70_000]},
    ]
    data = load(write("ids.jsonl", rows))
    assert [e.input_ids.tolist() for e in data.train] == [[1, 2, 3]] * 3 + [[1, 70_000]]
    assert [e.labels.tolist() for e in data.train][:3] == [
        [1, 2, 3],
        [-100, -100, 3],
        [-100, 2, -100],
    ]
    assert data.corpora[0].largest_id == 70_000
    assert data.summary()["flagged"] == {"unknown_ids": 1}


def test_ids_of_another_tokenizer_are_refused(write, load, make_tokenizer):
    with pytest.raises(DataError, match=r"ids\.jsonl:1: the token id 70000"):
        load(write("ids.jsonl", [{"input_ids": [1, 70_000]}]), make_tokenizer())


def test_columns_override_detection(write, texts, load):
    path = write("t.csv", "Text,category,question,answer\nQ,A,x,y\n")
    assert texts(path, columns={"prompt": "text", "response": "category"}) == [PLAIN]
    assert texts(path, columns={"text": "category"}) == ["⟦A§⟧"]
    assert texts(path, columns={"response": "category"}) == [PLAIN.replace("Q", "x")]
    with pytest.raises(DataError, match="did you mean 'category'"):
        load(path, columns={"text": "catgory"})


def test_unused_and_changing_columns_are_pointed_out(write, load):
    rows = [{"instruction": "a", "input": "b", "output": "c"}, {"input": "b", "output": "c"}]
    assert "| or prompt: input, response: output" in load(write("a.jsonl", rows)).notes[0]
    assert "not used: 'hint'" in load(write("b.jsonl", [{**rows[0], "hint": "d"}])).notes[0]


def calling(call):
    return {"messages": [USER, {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "category": "b"}, "'data.columns={prompt: text, response: category}'"),
        ({"text": "a", "french": "b"}, "could be raw text or a prompt"),
        ({"id": 1, "English Text": "a", "de": "b"}, '{prompt: "English Text", response: "de"}'),
        ({"question": "a", "answer": "b", "solution": "c"}, "'data.columns={response: answer}'"),
        ({"question": "a"}, "add the missing response column"),
        ({"chosen": "a", "rejected": "b"}, "'data.columns={text: chosen}'"),
        ({"prompt": "a", "chosen": "a", "rejected": {}}, "the rejected is {}, not text"),
        ({"question": "a", "answer": ["b"]}, "the response is ['b'], not text"),
        ({"messages": 3}, "not a list"),
        ({"messages": ["a"]}, "no role and content"),
        ({"messages": [{"role": "critic", "content": "a"}]}, "unknown role 'critic'"),
        ({"messages": [{"content": "a"}]}, "has no role"),
        ({"messages": [{"role": "user", "body": "a"}, REPLY]}, "['body'] but no content"),
        ({"messages": [{**USER, "content": [{"type": "audio_url"}]}]}, "type 'audio_url'"),
        ({"messages": [USER, {**REPLY, "weight": 0.5}]}, "weight 0.5; use 0 or 1"),
        ({"messages": [USER, REPLY] * 1001}, "limit of 2000 messages"),
        ({"messages": [USER, REPLY], "tools": [1]}, "each tool must be a JSON object"),
        ({"messages": [{"role": "system", "content": "a"}], "system": "b"}, "keep one"),
        (calling({"function": {}}), "no function name"),
        (calling({"name": "f", "arguments": "{x"}), "`arguments` is not valid JSON"),
        (calling({"name": "f", "arguments": "[]"}), "not a JSON object"),
        ({"input_ids": [1, 2.5]}, "not a list of token ids"),
        ({"input_ids": [1, -2]}, "token id -2"),
        ({"input_ids": [1, 2], "labels": [1]}, "1 values for 2 tokens"),
    ],
)
def test_unclear_and_malformed_rows(row, message, write, load):
    with pytest.raises(DataError, match=r"rows\.jsonl:1: ") as raised:
        load(write("rows.jsonl", [row]))
    assert message in str(raised.value)


def test_every_row_is_accounted_for(write, load):
    rows = [
        {"question": "Q", "answer": "A"},
        {"question": "Q" * 50, "answer": "A"},
        {"question": "Q", "answer": "A" * 50},
        {"question": "Q", "answer": " "},
        {"question": None, "answer": "A"},
        {"messages": []},
        {"messages": [{"role": "user"}, REPLY]},
        {},
        {"messages": [USER]},
        {"messages": [USER, {**REPLY, "weight": 0}]},
        {"question": "Q"},
        {"text": "another kind"},
        {"messages": [USER, REPLY, USER, {"role": "assistant"}]},
    ]
    path = write("rows.jsonl", rows)
    data = load(path, max_length=48, malformed="skip")
    summary = data.summary()
    lines = {why: [place["line"] for place in places] for why, places in summary["places"].items()}
    dropped = {
        "too_long": [2],
        "empty": [4, 5, 6, 7, 8],
        "no_labels": [9, 10],
        "malformed": [11, 12],
    }
    assert lines == {**dropped, "truncated": [3], "empty_reply": [13]}
    assert summary["dropped"] == {why: len(found) for why, found in dropped.items()}
    assert (summary["rows"], summary["kept"], summary["truncated"]) == (13, 3, 1)
    assert [(e.origin, len(e.labels)) for e in data.train][:2] == [
        (f"{path}:1", 23),
        (f"{path}:3", 48),
    ]
    assert any(f"{path}:2" in note and "72 tokens" in note for note in data.notes)
    assert load(path, max_length=48, malformed="skip", overlong="drop").summary()["kept"] == 2
    with pytest.raises(DataError, match=r":2: the row has 72 tokens.*Raise data\.max_length"):
        load(path, max_length=48, malformed="skip", overlong="error")
    with pytest.raises(DataError, match=r"No row is left.*Raise data\.max_length"):
        load(path, max_length=8, malformed="skip")


def test_odd_pairs_and_ids_are_counted(write, load):
    pairs = [{"prompt": "Q", "chosen": "A", "rejected": answer} for answer in ("A", "", "B" * 99)]
    summary = load(write("pairs.jsonl", pairs), max_length=40).summary()
    assert summary["flagged"] == {"same_answers": 1, "truncated": 1}
    assert summary["places"]["empty"][0]["detail"].startswith("in the rejected answer")
    rows = [{"input_ids": ids} for ids in ([1, 2], [1], [])]
    assert load(write("ids.jsonl", rows)).summary()["dropped"] == {"no_labels": 1, "empty": 1}


def test_documents_are_joined_and_cut(write, load, texts):
    path = write(
        "docs.jsonl", [{"text": text} for text in ("abc", "", "defghijk", "l<|endoftext|>")]
    )
    data = load(path, max_length=6)
    assert texts(data) == ["⟦abc§⟧d⟦e⟧", "⟦fghijk⟧", "⟦§⟧l⟦§⟧"]
    assert [example.documents for example in data.train] == [(4, 2), (), (1, 2)]
    assert [example.origin[-1] for example in data.train] == ["1", "3", "3"]
    assert (data.summary()["kept"], data.summary()["dropped"]) == (3, {"empty": 1})
    assert texts(path, max_length=6, attend_across_documents=True) == [
        "⟦abc§de⟧",
        "⟦fghijk⟧",
        "⟦§l§⟧",
    ]
    assert texts(path, max_length=6, pack=False) == ["⟦abc§⟧", "⟦defghi⟧", "⟦jk§⟧", "⟦l§⟧"]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("separator", ["\n", " ", "\n\n  "])
def test_a_long_document_has_the_ids_of_one_call(
    kind, separator, make_tokenizer, as_transformers, write, load
):
    tokenizer = make_tokenizer(kind=kind, start=True)
    text = f"The quick brown fox is there{separator}" * (plain_text.PASSAGE_CHARS // 10)
    expected = [*as_transformers(tokenizer)(text)["input_ids"], tokenizer.end_id]
    for path in (
        write("long.md", text.replace("\n", "\r\n")),
        write("long.jsonl", [{"text": text}]),
    ):
        data = load(path, tokenizer, max_length=1000)
        assert np.concatenate([e.input_ids for e in data.train]).tolist() == expected
        assert data.summary()["rows"] == 1
        assert all(example.documents == () for example in data.train)


def test_a_text_with_a_start_token_gets_no_second(make_tokenizer, write, texts):
    path = write("docs.jsonl", [{"text": "<s>a"}, {"text": "a</s>"}])
    assert texts(path, make_tokenizer(start=True), pack=False) == ["⟦<s>a</s>⟧"] * 2
