"""Other tools' shapes give the examples of OpenAI's, and advice works when it is followed."""

import json
import re
import shlex

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from meshloom.data.errors import DataError
from meshloom.data.text.readers.in_memory import save_rows
from meshloom.data.text.schema.notation import python_as_json


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def text(words, **more):
    return {"type": "text", "text": words, **more}


Q, A, B = say("user", "Q"), say("assistant", "A"), say("assistant", "B")
PLAIN = "User:\nQ§\nAssistant:\n⟦A§⟧\n"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
CAPITALS = {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}}
NAMED = {"name": "tide", "description": "Tides"}
TOOL = {**NAMED, "parameters": SCHEMA}
PORTS = [{"port": "Ash"}, {"port": "Elm"}]
CALLS = [{"name": "tide", "arguments": port} for port in PORTS]
RESULTS = ['{"m": 4}', '{"m": 1}']
STANDARD = {
    "messages": [
        say("system", "S"),
        Q,
        say(
            "assistant",
            "",
            reasoning_content="Look.",
            tool_calls=[{"type": "function", "function": call} for call in CALLS],
        ),
        *(say("tool", result) for result in RESULTS),
        A,
    ],
    "tools": [{"type": "function", "function": TOOL}],
}
DIALECTS = {
    "responses": {
        "instructions": "S",
        "messages": [
            say("user", [{"type": "input_text", "text": "Q"}], type="message"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
            *({"type": "function_call", "name": "tide", "arguments": json.dumps(p)} for p in PORTS),
            *({"type": "function_call_output", "output": result} for result in RESULTS),
            say("assistant", [{"type": "output_text", "text": "A"}]),
        ],
        "tools": [{"type": "function", **TOOL}],
    },
    "anthropic": {
        "system": [text("S", cache_control={"type": "ephemeral"})],
        "messages": [
            Q,
            say(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Look.", "signature": "x"},
                    {"type": "redacted_thinking", "data": "x"},
                    *({"type": "tool_use", "name": "tide", "input": port} for port in PORTS),
                ],
            ),
            say(
                "user",
                [
                    {"type": "tool_result", "content": RESULTS[0]},
                    {"type": "tool_result", "content": [text(RESULTS[1])]},
                ],
            ),
            A,
        ],
        "tools": [{**NAMED, "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": "S"}]},
        "contents": [
            {"parts": [{"text": "Q"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Look.", "thought": True},
                    {"functionCall": {"name": "tide", "args": PORTS[0]}},
                    {"function_call": {"name": "tide", "args": PORTS[1]}, "text": None},
                ],
            },
            {"parts": [{"functionResponse": {"response": json.loads(r)}} for r in RESULTS]},
            {"role": "model", "parts": [{"text": "A"}]},
        ],
        "tools": [{"functionDeclarations": [{**NAMED, "parameters": CAPITALS}]}],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}, {"cachePoint": {"type": "default"}}],
        "messages": [
            say("user", [{"text": "Q"}]),
            say(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": "Look."}}},
                    *({"toolUse": {"name": "tide", "input": port}} for port in PORTS),
                ],
            ),
            say("user", [{"toolResult": {"content": [{"json": json.loads(r)}]}} for r in RESULTS]),
            say("assistant", [{"text": "A"}]),
        ],
        "toolConfig": {"tools": [{"toolSpec": {**NAMED, "inputSchema": {"json": SCHEMA}}}]},
    },
    "ms-swift": {
        "system": "S",
        "messages": [
            Q,
            say("assistant", "", reasoning_content="Look."),
            *(say("tool_call", json.dumps(call)) for call in CALLS),
            *(say("tool_response", result) for result in RESULTS),
            A,
        ],
        "tools": json.dumps([TOOL]),
        "videos": [],
    },
    "llama-factory": {
        "messages": [
            say("system", [{"type": "text", "value": "S"}], loss_weight=0.0),
            say("user", [{"type": "text", "value": "Q"}], loss_weight=0.0),
            say(
                "assistant",
                [
                    {"type": "reasoning", "value": "Look."},
                    *({"type": "tool_call", "value": json.dumps(call)} for call in CALLS),
                ],
            ),
            *(say("tool", [{"type": "text", "value": result}]) for result in RESULTS),
            say("assistant", [{"type": "text", "value": "A"}], loss_weight=1.0),
        ],
        "tools": [json.dumps(TOOL)],
    },
}


@pytest.fixture(scope="module")
def qwen(make_tokenizer, trl_templates):
    return make_tokenizer((trl_templates / "qwen3.jinja").read_text())


def ids(data):
    return [(e.input_ids.tolist(), e.labels.tolist()) for e in data.train]


@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialect_gives_transformers_ids_for_the_standard_form(
    name, write, load, qwen, as_transformers
):
    found = ids(load(write("rows.jsonl", [DIALECTS[name]]), qwen))
    assert found == ids(load(write("standard.jsonl", [STANDARD]), qwen))
    expected = as_transformers(qwen).apply_chat_template(
        STANDARD["messages"], tools=STANDARD["tools"], return_dict=False
    )
    assert found[-1][0] == expected


@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialect_survives_pandas_csv(name, write, texts, tmp_path):
    pd.DataFrame([DIALECTS[name]]).to_csv(tmp_path / "rows.csv")
    assert texts(tmp_path / "rows.csv") == texts(write("standard.jsonl", [STANDARD]))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "list"])
def test_every_orientation_of_pandas_json(orient, write, texts):
    frame = pd.DataFrame({"question": ["Q", "Q"], "answer": ["A", "A"]}, index=[7, 3])
    saved = json.dumps(frame.to_dict("list")) if orient == "list" else frame.to_json(orient=orient)
    assert texts(write("rows.json", saved)) == [PLAIN] * 2


def test_what_datasets_writes(write, texts, tmp_path):
    import datasets

    wind = {"name": "wind", "parameters": {"type": "object", "properties": {"at": {"type": "x"}}}}
    asking = say("assistant", "", tool_calls=[{"name": "wind", "arguments": {"at": None}}])
    tools = [{"type": "function", "function": wind}]
    path = write("rows.jsonl", [STANDARD, {"messages": [say("user", "It's\n\\"), asking]}])
    write("more.jsonl", [STANDARD, {"messages": [Q, asking], "tools": tools}])
    for source in (path, str(tmp_path / "more.jsonl")):
        table = datasets.Dataset.from_json(source, cache_dir=str(tmp_path / "cache"))
        table.to_parquet(tmp_path / "rows.parquet")
        table.to_csv(tmp_path / "rows.csv")
        in_memory = save_rows(pq.read_table(tmp_path / "rows.parquet"))
        for saved in (tmp_path / "rows.parquet", tmp_path / "rows.csv", in_memory):
            assert texts(saved) == texts(source)


def test_arrow_maps_objects_of_lists_and_bad_json(texts, tmp_path):
    arguments = pa.array([[("port", "Ash")]], pa.map_(pa.string(), pa.string()))
    calls = pa.StructArray.from_arrays([pa.array(["tide"]), arguments], ["name", "arguments"])
    turns = {"role": ["user", "assistant"], "content": ["Q", ""]}
    table = {"messages": [turns], "tool_calls": calls, "meta": pa.array(["{"], pa.json_())}
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    assert f"⟦Call: {json.dumps(CALLS[0])}§⟧" in texts(tmp_path / "t.parquet")[0]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("['a' 'b']", ["a", "b"]),
        ("[1. 0.\n 1.]", [1, 0, 1]),
        ("{'a': array([1, 2], dtype=int32), 'b': (None, nan,)}", {"a": [1, 2], "b": [None] * 2}),
        ("[np.int64(3), np.str_('\\x1b'), np.True_]", [3, "\x1b", True]),
        ("[__import__('os')]", None),
        ("[1, 2)", None),
        ("['\\N{no such}']", None),
    ],
)
def test_python_notation(written, value):
    assert json.loads(python_as_json(written) or "null") == value


def ranked(label, words):
    return {"content": [{"text": words}], "preferenceLabel": label}


def scored(score, words):
    return {"score": score, "completion": {"role": "model", "parts": [{"text": words}]}}


CANDIDATES = [ranked("non-preferred", "B"), ranked("preferred", "A")]
PAIRS = [
    {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
    {"messages": [Q, A], "rejected_response": "B"},
    {"messages": [Q, A], "rejected_response": [B]},
    {"query": "Q", "response": "A", "rejected_response": "B"},
    {"chosen_messages": [{**Q, "id": 1}, A], "rejected_messages": [{**Q, "id": 2}, B]},
    {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
    {"chosen": "User: Q\nAssistant: A", "rejected": "User: Q\nAssistant: B"},
    {"chosen": "Q A", "rejected": "Q B", "id": 1},
    {"contents": [Q], "completions": [scored(1, "A"), scored(0, "B")]},
    {"messages": [Q, {"role": "assistant", "candidates": CANDIDATES}]},
]


@pytest.mark.parametrize("row", PAIRS)
def test_pairs(row, write, load, texts, tmp_path):
    pd.DataFrame([row]).to_csv(tmp_path / "pairs.csv", index=False)
    for path in (write("pairs.jsonl", [row]), tmp_path / "pairs.csv"):
        data = load(path, pairs=True)
        assert texts(data) == [PLAIN]
        rejected = next(iter(data.train)).extras["rejected"]
        assert rejected["input_ids"].tolist() == [*b"User:\nQ", 256, *b"\nAssistant:\nB", 256, 10]
        assert rejected["labels"][rejected["labels"] != -100].tolist() == [ord("B"), 256]


def test_pairs_under_another_objective_are_pointed_out(write, load, texts):
    assert "only the chosen answers" in load(write("a.jsonl", PAIRS[:1])).notes[-1]
    data = load(write("b.jsonl", [{"messages": [Q, A, Q, A], "rejected_response": "B"}]))
    assert texts(data) == [PLAIN * 2]
    assert "not used: 'rejected_response'" in data.notes[0]


def test_a_pair_with_two_prompts_or_no_reply_is_dropped(write, load):
    rows = [PAIRS[1], {"chosen": [Q, A], "rejected": [say("user", "Other"), B]}]
    rows += [{"messages": [Q], "rejected_response": "B"}]
    dropped = load(write("pairs.jsonl", rows), pairs=True).summary()["dropped"]
    assert dropped == {"contradictory": 1, "no_labels": 1}


EMAIL = '{"role": "clerk", "from": "Al", "content": "Hi"}'
HITS = [{"text": "a", "score": 1}]
THOUGHT = {"messages": [Q, {**A, "reasoning_content": "R"}]}
CALLING = {"messages": [Q, say("assistant", "", tool_calls=CALLS)], "tools": [TOOL]}


@pytest.mark.parametrize(
    ("row", "standard"),
    [
        (
            {"conversation": [{"system": "S", "input": "Q", "output": "A"}]},
            [say("system", "S"), Q, A],
        ),
        ({"conversation": [{"human": "Q", "assistant": "A"}] * 2}, [Q, A, Q, A]),
        ({"messages": [Q], "response": "A"}, [Q, A]),
        ({"messages": [Q, B, Q, A], "loss_mask": [0, 0, 0, 1]}, [Q, {**B, "weight": 0}, Q, A]),
        ({"question": "Q", "answer": "A", "contents": "candidates"}, [Q, A]),
        ({"prompt": EMAIL, "response": EMAIL}, [say("user", EMAIL), say("assistant", EMAIL)]),
        ({"messages": [Q, A], "system": EMAIL}, [say("system", EMAIL), Q, A]),
        ({"query": "Q", "tool_calls": json.dumps(CALLS)}, CALLING["messages"]),
        (
            {"messages": [Q, say("user", [{"type": "tool_result", "content": HITS}]), A]},
            [Q, say("tool", json.dumps(HITS)), A],
        ),
        ({"messages": [Q, say("assistant", None, refusal="A")]}, [Q, A]),
        ({"prompt": [text("Q")], "response": [text("A")]}, [Q, A]),
        ({"Question": "Q", "Complex_CoT": "R", "Response": "A"}, THOUGHT),
        ({"messages": [Q, A], "thinking": ["R"]}, THOUGHT),
        ({"input": [Q], "output": "A", "reasoning": "off"}, [Q, A]),
        ({"prompt": "Q", "response": "A", "reasoning": "A"}, [Q, A]),
        ({"query": "Q", "answers": json.dumps(CALLS), "tools": [TOOL]}, CALLING),
        ({"query": "Q", "tool_calls": CALLS, "tools": TOOL}, CALLING),
        (
            {
                "messages": [Q, *(say("assistant", "", tool_calls=[c]) for c in CALLS)],
                "tools": [TOOL],
            },
            CALLING,
        ),
        ({"query": "Q", "answer": json.dumps(CALLS)}, [Q, say("assistant", json.dumps(CALLS))]),
        (
            {"query": "Q", "answer": '{"name": "Al"}', "tools": [TOOL]},
            {**CALLING, "messages": [Q, say("assistant", '{"name": "Al"}')]},
        ),
    ],
)
def test_columns_and_items_that_stand_for_messages(row, standard, write, texts):
    assert texts(write("a.jsonl", [row])) == texts(write("b.jsonl", [standard]))


@pytest.mark.parametrize(
    "reply",
    [
        *({**B, key: False} for key in ("loss", "train", "training", "trainable")),
        *({**B, key: 0.0} for key in ("loss_weight", "Loss Mask")),
        {**B, "loss_scale": "0"},
        {**B, "masked": True},
        say("assistant", [text("B", weight=0)]),
    ],
)
def test_a_loss_flag_makes_a_reply_context(reply, write, texts):
    path = write("rows.jsonl", [{"messages": [Q, reply, Q, A], "system": "S"}])
    assert texts(path) == ["System:\nS§\nUser:\nQ§\nAssistant:\nB§\n" + PLAIN]


def test_rows_that_are_marked_as_bad_are_dropped(write, load, texts):
    rows = [{"messages": [Q, A], "label": True}, {"messages": [Q, B], "kto_tag": False}]
    rows += [{"prompt": "Q", "completion": "B", "label": "FALSE"}]
    rows += [{"messages": [Q, B], "weight": 0}, {"messages": [Q, {**B, "loss": 1, "weight": 0}]}]
    data = load(write("rows.jsonl", rows))
    assert texts(data) == [PLAIN]
    assert data.summary()["dropped"] == {"undesirable": 2, "no_labels": 1, "contradictory": 1}
    path = write("rows.csv", "prompt,completion,label\nQ,A,1\nQ,B,0\n")
    assert texts(path, columns={"label": "label"}) == [PLAIN]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({**Q, "train": True}, "only replies are trained"),
        ({**A, "mask": True}, "could mean either"),
        ({**A, "train_detail": [{"begin_offset": 0}]}, "by offsets"),
        ({**Q, "videos": ["a.mp4"]}, "video or sound"),
        ({**Q, "images": ["a.png"]}, "use a vision model"),
        ({"parts": [{"fileData": {"mimeType": "audio/wav", "fileUri": "a"}}]}, "audio/wav"),
        (say("user", [{"document": {"name": "a"}}]), "only text and images"),
        (say("user", [{"type": "tool_use", "name": "f"}]), "make it the assistant's"),
        (
            say("assistant", [{"type": "thinking", "thinking": "R", "weight": 0}, text("A")]),
            "not its reasoning",
        ),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(message, cause, write, load):
    with pytest.raises(DataError, match=cause):
        load(write("rows.jsonl", [{"messages": [Q, message, A]}]))


@pytest.mark.parametrize(
    ("row", "options", "first"),
    [
        ({"turns": [Q, A], "topic": "x"}, {}, PLAIN),
        ({"tags": ["x"], "true": "Q", "Größe": "A"}, {}, PLAIN),
        ({"id": 1, "dialogue": "Q", "summary": "A"}, {}, PLAIN),
        ({"contents": "Q"}, {}, "⟦Q§⟧"),
        ({"text": "Q", "category": "A"}, {}, PLAIN),
        ({"question": "Q", "query": "q", "answer": "A", "output": "a"}, {}, PLAIN),
        ({"ask": "Q", "answer": "A", "output": "a"}, {"columns": {"prompt": "ask"}}, PLAIN),
        ({"ask": "Q", "bad": "B", "good": "A"}, {"pairs": True}, PLAIN),
        ({"ask": "Q", "chosen": "A is", "rejected": "A was"}, {}, PLAIN.replace("A§", "A is§")),
        ({"one": [Q, A], "two": [Q, B]}, {"pairs": True}, PLAIN),
        ({"messages": [Q, A], "images": ["a.png"], "audios": ["a.wav"]}, {}, PLAIN),
        ({"messages": [Q, A], "objects": {"ref": ["a"], "bbox": [[0, 0, 1, 1]]}}, {}, PLAIN),
        ({"messages": [Q, A], "sample_weight": 0.5}, {}, PLAIN),
        ({"input_ids": [65, 66, 67], "labels": [-100, 67, 256]}, {}, "⟦ABC⟧"),
    ],
)
def test_advice_works_when_it_is_followed(row, options, first, write, texts):
    path = write("rows.jsonl", [row])
    with pytest.raises(DataError) as raised:
        texts(path, **options)
    settings = re.findall(r"'data\.columns=\{.*?\}'", str(raised.value))
    given = [yaml.safe_load(shlex.split(word)[0].partition("=")[2]) for word in settings]
    results = [texts(path, **{**options, "columns": columns}) for columns in given]
    assert results[0] == [first]


def test_no_setting_is_offered_that_would_fail(write, load):
    with pytest.raises(DataError, match=r"no setting of data\.columns fits"):
        load(write("rows.jsonl", [{"a": [1], "b": {"c": 2}}]))


def test_columns_that_are_options_of_the_template(write, load, qwen):
    rows = [{"messages": [Q, A], "chat_template_kwargs": {"enable_thinking": False}}]
    path = write("rows.csv", "prompt,response,enable_thinking\nQ,A,FALSE\n")
    assert ids(load(path, qwen)) == ids(load(write("rows.jsonl", rows), qwen))
    assert "enable_thinking: enable_thinking" in load(path, qwen).summary()["columns"][0]
    assert "not used: 'enable_thinking'" in load(path).notes[0]


IDS = [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [*IDS, 0], "attention_mask": [1, 1, 2, 2, 2, 3, 0]},
        {"input_ids": IDS, "seq_lengths": [2, 3, 1], "attention_mask": [1] * 6},
        {"input_ids": [0, *IDS], "seq_lens": [2, 3, 1], "attention_mask": [0] + [1] * 6},
        {"input_ids": IDS, "position_ids": [0, 1, 0, 1, 2, 0], "cu_seqlens": [0, 2, 5, 6]},
        {"input_ids": "[1 2 3 4 5 6]", "segment_ids": [0, 0, 1, 1, 1, 2]},
    ],
)
def test_packed_rows_keep_their_documents_apart(row, write, load):
    path = write("rows.jsonl", [{"input_ids": [7, 8]}, row])
    plain, packed = (data := load(path)).train
    assert (plain.documents, packed.documents) == ((), (2, 3, 1))
    assert packed.labels.tolist() == [1, 2, -100, 4, 5, -100]
    assert data.corpora[0].longest_part == 3
    assert list(load(path, max_length=4).train)[1].documents == (2, 2)
    joined = list(load(path, attend_across_documents=True).train)[1]
    assert (joined.documents, joined.labels.tolist()) == ((), IDS)


@pytest.mark.exhaustive
def test_rows_that_trl_packed(load, tmp_path):
    import datasets
    from trl.data_utils import pack_dataset

    rows = {"input_ids": [[1, 2, 3], [4, 5]], "completion_mask": [[0, 0, 1], [1, 1]]}
    pack_dataset(datasets.Dataset.from_dict(rows), 8).to_parquet(tmp_path / "packed.parquet")
    (example,) = load(tmp_path / "packed.parquet").train
    assert (example.documents, example.labels.tolist()) == ((3, 2), [-100, -100, 3, -100, 5])


def test_masks_combine_and_contradictions_are_dropped(write, load):
    masks = {"completion_mask": [0, 1, 1, 1, 1, 0], "assistant_masks": [1.0, 1, 1, 0, 1, 1]}
    rows = [{**masks, "prompt_len": 2}, {"seq_lengths": [2, 2]}]
    rows += [{"seq_lengths": [3, 3], "position_ids": [0, 1, 0, 1, 2, 3]}]
    data = load(write("rows.jsonl", [{"input_ids": IDS, **row} for row in rows]))
    assert ids(data) == [(IDS, [-100, -100, 3, -100, 5, -100])]
    assert data.summary()["dropped"] == {"contradictory": 2}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"target_ids": [2, 3, -100, 5, 6, -100]}, "shifted already"),
        ({"loss_mask": [0, 1, 2, 1, 1, 1]}, "no weights"),
        ({"position_ids": [0, 1, 2, 7, 8, 9]}, "has gaps"),
        ({"prompt_length": 9}, "9 for 6 tokens"),
        ({"labels": "[1 2 ... 5 6]"}, "save the table again"),
        ({"pixel_values": [[0.5]]}, "would not be shown"),
    ],
)
def test_rows_of_ids_that_would_teach_something_else(row, cause, write, load):
    with pytest.raises(DataError, match=cause):
        load(write("rows.jsonl", [{"input_ids": IDS, **row}]))
