"""Turns that need an example of their own, template options, and templates past their budget."""

import json
import time
import tracemalloc

import pytest

from meshloom.data.errors import DataError
from meshloom.data.text import TextOptions, TextSource, load_data, load_tokenizer
from meshloom.data.text.rows import RowError
from meshloom.data.text.schema.messages import Chat
from meshloom.data.text.tokenize.labels import ChatLabeller

PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
CALL = {"type": "function", "id": "c1", "function": {"name": "tide", "arguments": {"at": "A"}}}


def looping(body):
    return "{% for m in messages %}<{{ m.role }}>" + body + "<over>{% endfor %}" + PROMPT


PLAIN = looping("{{ m.content }}")
LAST_THINKS = looping(
    "{% if loop.last and m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
)


def user(content):
    return {"role": "user", "content": content}


def reply(content, **others):
    return {"role": "assistant", "content": content, **others}


@pytest.fixture
def with_template(write, trl_templates):
    """The `bytes` tokenizer with a template: its text, or the name of one of TRL's."""

    def make(source):
        path = write("t.jinja", source) if "{" in source else trl_templates / f"{source}.jinja"
        return load_tokenizer("bytes", path)

    return make


@pytest.fixture
def shown(with_template, write, texts):
    def run(source, *messages, row=None, **options):
        path = write("t.jsonl", [{"messages": messages, **(row or {})}])
        return texts(path, with_template(source), max_length=options.pop("size", 9000), **options)

    return run


def thoughtful(name, turns=3):
    pairs = [(user(f"{name}{n}"), reply("A", reasoning_content=f"R{n}")) for n in range(turns)]
    return [message for pair in pairs for message in pair]


def test_each_turn_is_trained_once_with_its_reasoning(shown):
    chat = [*thoughtful("Q", 1), user("b"), reply("B"), *thoughtful("Z", 1)]
    assert shown(LAST_THINKS, *chat) == [
        "<user>Q0<over><assistant>⟦<think>R0</think>A<over>⟧",
        "<user>Q0<over><assistant>A<over><user>b<over><assistant>⟦B<over>⟧"
        "<user>Z0<over><assistant>⟦<think>R0</think>A<over>⟧",
    ]


def test_a_split_row_that_is_too_long(with_template, write, load):
    path, tokenizer = write("t.jsonl", [thoughtful("Q", 900)]), with_template(LAST_THINKS)
    summary = load(path, tokenizer, max_length=70).summary()
    assert (summary["kept"], summary["truncated"], summary["train_examples"]) == (1, 1, 2)
    with pytest.raises(DataError, match="No row is left"):
        load(path, tokenizer, max_length=70, overlong="drop")
    path = write("plain.jsonl", [[user("a"), reply("b")] * 900])
    assert load(path, with_template(PLAIN), max_length=70).summary()["truncated"] == 1


def test_a_held_out_fraction_takes_whole_rows(with_template, write):
    path = write("t.json", json.dumps([{"messages": thoughtful(name)} for name in "abcdefghijkl"]))
    tokenizer = with_template(LAST_THINKS)
    for seed in range(4):
        data = load_data([TextSource(path)], tokenizer, eval=0.25, split_seed=seed)
        train, held = (
            {e.input_ids[len("<user>")] for e in part} for part in (data.train, data.eval)
        )
        assert not train & held
        assert (len(data.train), len(data.eval)) == (3 * len(train), 3 * len(held))
    with pytest.raises(DataError, match="too few rows"):
        load_data([TextSource(write("one.jsonl", [thoughtful("a")]))], tokenizer, eval=0.4)


def test_a_pair_whose_answer_would_be_split(with_template, write, load):
    other = [*thoughtful("Q", 1)[:1], reply("No")]
    path = write("t.jsonl", [{"chosen": thoughtful("Q"), "rejected": other}])
    with pytest.raises(DataError, match=r"several turns.*data\.train_on=last"):
        load(path, with_template(LAST_THINKS), pairs=True)
    assert len(load(path, with_template(LAST_THINKS), pairs=True, train_on="last").train) == 1


@pytest.mark.parametrize(
    ("end", "content"), [("</think>", "<think>4</think>4"), ("####", "2+2\n#### 4")]
)
def test_what_the_template_cuts_from_a_reply_is_trained(end, content, shown):
    source = looping(f"{{{{ m.content.split('{end}')[-1] }}}}")
    assert shown(source, user("Q"), reply(content)) == [
        f"<user>Q<over><assistant>⟦{content}<over>⟧"
    ]


def test_reasoning_without_a_place_is_refused_and_the_advice_works(shown):
    with pytest.raises(DataError, match="no place for it; put it in the reply's content"):
        shown("qwen2_5", user("Q"), reply("A", reasoning_content="R"))
    assert "⟦<think>R</think>A<" in shown("qwen2_5", user("Q"), reply("<think>R</think>A"))[0]


def test_reasoning_after_a_prompt_that_forbids_it(shown):
    source = PLAIN.replace("<assistant>{%", "<assistant><think></think>{%")
    with pytest.raises(DataError, match="answer without any; remove the reasoning"):
        shown(source, user("Q"), reply("<think>R</think>A"))
    (text,) = shown(source, user("Q"), reply("<think>\n</think>\nA"))
    assert text == "<user>Q<over><assistant><think></think>⟦A<over>⟧"


def test_a_system_message_that_moves_to_the_last_question(shown):
    body = "{{ 'RULES ' if loop.last and m.role == 'user' }}{{ m.content }}"
    assert shown(looping(body), user("a"), reply("A"), user("b"), reply("B")) == [
        "<user>RULES a<over><assistant>⟦A<over>⟧",
        "<user>a<over><assistant>A<over><user>RULES b<over><assistant>⟦B<over>⟧",
    ]


def test_a_greeting_that_no_server_can_ask_for(with_template, write, load, texts):
    tokenizer = with_template("{{ messages[0].role[:0] }}" + PLAIN)
    data = load(write("t.jsonl", [[reply("Hi"), user("a"), reply("b")], [reply("Hi")]]), tokenizer)
    assert texts(data, tokenizer) == ["<assistant>Hi<over><user>a<over><assistant>⟦b<over>⟧"]
    assert data.summary()["flagged"] == {"unprompted": 1}
    assert data.summary()["dropped"] == {"no_labels": 1}


def test_text_that_is_written_after_the_result(shown):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}<model>"
        "{% elif m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<result>"
        "{{ loop.nextitem.content + '</result>' if not loop.last }}{{ m.content }}"
        "{% elif m.role != 'tool' %}{{ m.content }}<over>{% endif %}{% endfor %}"
    )
    chat = [user("Q"), reply("Look. ", tool_calls=[CALL]), {"role": "tool", "content": "high"}]
    call = f"Q<model>⟦{json.dumps(CALL['function'])}<result>⟧"
    assert shown(source, *chat, reply("A")) == [call + "high</result>⟦Look. A<over>⟧"]
    assert shown(source, *chat[:2]) == [call + "Look. "]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2", "gemma4_v10"])
def test_results_inside_the_assistants_message_have_no_labels(name, shown):
    results = [{"name": "tide", "response": {"level": "SECRET"}}]
    text = "".join(shown(name, user("Q"), reply("Done", tool_calls=[CALL], tool_responses=results)))
    written = [piece.partition("⟧")[0] for piece in text.split("⟦")[1:]]
    assert "SECRET" in text
    assert [one.startswith("<|tool_call>call:tide") for one in written] == [True, False]
    assert written[1] == "Done<turn|>"


def test_spelled_out_tools_and_results_are_written_once(shown):
    system = {"role": "system", "content": f"Use <tools>{[TOOL]}</tools>"}
    wrapped = "<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>\n"
    chat = [user("Q"), reply("", tool_calls=[CALL, CALL]), {"role": "tool", "content": wrapped}]
    (text,) = shown("qwen2_5", system, *chat, reply("A"), row={"tools": [TOOL]})
    assert text.count("parameters") == 1
    assert f"user\n{wrapped.strip()}<|im_end|>" in text
    mention = {"role": "system", "content": 'Call "name": "tide" first.'}
    assert "parameters" in shown("qwen2_5", mention, *chat, reply("A"), row={"tools": [TOOL]})[0]


def test_keys_that_only_some_templates_read(with_template, as_transformers, write, load, shown):
    chat = [{"role": "system", "content": "S", "functions": "[tide]"}, user("Q")]
    chat.append(reply("", function_calls="tide()"))
    (text,) = shown("olmo3_instruct", *chat)
    served = as_transformers(with_template("olmo3_instruct")).apply_chat_template(
        chat, tokenize=False
    )
    assert text.replace("⟦", "").replace("⟧", "") == served.replace("<|endoftext|>", "§")
    assert text.endswith("⟦<function_calls>tide()</function_calls>§⟧")
    with pytest.raises(DataError, match="ignores tool calls"):
        shown(PLAIN, *chat)
    data = load(write("f.jsonl", [[*chat[:2], reply("A")]]), with_template(PLAIN))
    assert data.summary()["flagged"] == {"tools_ignored": 1}


def test_a_rows_options_outrank_the_recipes(shown):
    chat, off = (user("Q"), reply("A")), {"enable_thinking": False}
    assert "</think>\n\n⟦A" in shown("qwen3", *chat, template_options=off)[0]
    row = {"chat_template_kwargs": {"enable_thinking": True, "xml_tools": []}}
    assert "⟦<think>" in shown("qwen3", *chat, template_options=off, row=row)[0]


def test_an_option_that_the_template_does_not_read(shown):
    chat = user("Q"), reply("A")
    with pytest.raises(DataError, match=r"no option 'enable_thinking'.*mean `thinking`"):
        shown("deepseekv3_v5", *chat, template_options={"enable_thinking": True})
    assert "<think>⟦" in shown("deepseekv3_v5", *chat, template_options={"thinking": True})[0]
    for name in ("effort", "messages"):
        with pytest.raises(DataError, match=rf"t\.jsonl:1: in the row's .*no option '{name}'"):
            shown("qwen3", *chat, row={"chat_template_kwargs": {name: "high"}})


def test_a_delimiter_in_a_rows_options_stays_text(with_template, write, load):
    row = {"messages": [user("Q"), reply("A")], "chat_template_kwargs": {"rules": "<|endoftext|>"}}
    (example,) = load(write("t.jsonl", [row]), with_template("{{ rules }}" + PLAIN)).train
    assert 256 not in example.input_ids


def test_parts_of_a_reply_that_are_not_trained(with_template):
    chat = Chat([user("Q"), reply(" ab, ab ")], untrained={1: [(0, 5)]})
    labeller = ChatLabeller(with_template(looping("{{ m.content | trim }}")), TextOptions())
    (example,) = labeller.label_text(chat).examples
    assert [example.text[start:end].strip() for start, end in example.spans] == ["ab<over>"]
    chat.messages[1]["content"] = "bcd aZ"
    labeller = ChatLabeller(
        with_template(looping("{{ m.content.replace('Z', 'Y') }}")), TextOptions()
    )
    with pytest.raises(RowError, match="only a part is trained"):
        labeller.label_text(chat)


def repeated(step, start="'ab'", end="ns.x"):
    loop = "{% for _ in range(60) %}" + step + "{% endfor %}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{{{{ {end} }}}}"


@pytest.mark.parametrize(
    "source",
    [
        *(
            repeated(f"{{% set ns.x = {grown} %}}")
            for grown in (
                "ns.x + ns.x",
                "ns.x ~ ns.x",
                "ns.x * 2",
                "[ns.x, ns.x]",
                "{'a': ns.x, 'b': ns.x}",
                "dict(a=ns.x, b=ns.x)",
                "namespace(a=ns.x, b=ns.x)",
                "[ns.x, ns.x] | join",
                "ns.x.join('abc')",
                "ns.x.replace('a', ns.x)",
                "ns.x | replace('a', 'aa')",
                "'%s%s' % (ns.x, ns.x)",
                "'{0}{0}'.format(ns.x)",
                "ns.x | tojson",
                "ns.x.encode('utf-16').hex()",
            )
        ),
        repeated("{% set ns.x = ns.x + ns.x %}", "[1]", "ns.x | length"),
        repeated("{% set ns.x = ns.x * ns.x %}", "3"),
        repeated("{% set y %}{{ ns.x }}{{ ns.x }}{% endset %}{% set ns.x = y %}"),
        "{% set x = 'ab' %}" + "{% set x = x + x %}" * 60,
        "{% macro f(x, n) %}{{ f(x ~ x, n - 1) if n }}{% endmacro %}{{ f('ab', 60) }}",
        "{{ 'a' | center(3000000000) }}",
        "{{ 'a'.ljust(3000000000) }}",
        "{{ '%3000000000d' % 1 }}",
        "{{ '%*d' | format(3000000000, 1) }}",
        "{{ '{:{}}'.format(1, 3000000000) }}",
        "{{ strftime_now('%3000000000Y') }}",
        "{{ 'a\nb' | indent(3000000000) }}",
        "{{ '\t'.expandtabs(2000000000) }}",
        "{{ [1] | tojson(indent=3000000000) }}",
        "{{ [1] | batch(3000000000, 0) | list }}",
        "{{ ([[1]] * 99999) | sum(start=[]) }}",
        "{{ range(99999) | map('string') | map('center', 999999) | list | length }}",
    ],
)
def test_a_template_that_builds_a_huge_value_is_refused_at_once(source, with_template):
    tokenizer, start = with_template(source + PLAIN), time.thread_time()
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"huge value|without end"):
            ChatLabeller(tokenizer, TextOptions())
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()
    assert time.thread_time() - start < 3


def test_a_large_row_is_within_the_budget(with_template, write, load):
    path = write("t.jsonl", [{"messages": [user("a"), reply("word " * 2**19)]}])
    assert load(path, with_template("gemma4"), max_length=64).summary()["truncated"] == 1
