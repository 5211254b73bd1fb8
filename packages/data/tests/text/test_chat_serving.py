"""The rule for labels, under every template that TRL ships.

A token has a label exactly when a served model would have to write it, after the tokens that it
would then see. The oracle plays the server with transformers: it builds each turn's prompt, and
reads the labels from there up to a stop token of the table below.
"""

import importlib.util
import json
import re
from pathlib import Path

import jinja2
import pytest
import tokenizers

from meshloom.data.errors import DataError
from meshloom.data.text.tokenize.tokenizer import TextTokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SAMPLE = {"deepseekv3", "gemma4_v10", "glm4_7", "gptoss", "llama3_1_v2", "nemotron_3_nano"}
SAMPLE |= {"olmo3_instruct", "qwen3", "qwen3_5_nothink", "qwen3_8"}
NAMES = [
    pytest.param(file.stem, marks=[] if file.stem in SAMPLE else pytest.mark.exhaustive)
    for file in sorted(FOLDER.glob("*.jinja"))
]
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "gemma4|diffusion": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": [],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The tide",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "Where"}},
        },
    },
}


def user(content):
    return {"role": "user", "content": content}


def reply(content, reasoning=None, port=None):
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if port:
        function = {"name": "tide", "arguments": {"port": port}}
        message["tool_calls"] = [{"id": f"call{port}", "type": "function", "function": function}]
    return message


def result(port):
    return {"role": "tool", "content": "SECRET", "tool_call_id": f"call{port}", "name": "tide"}


SYSTEM = {"role": "system", "content": "SECRET rules"}
Q1, Q2 = user("SECRET one"), user("SECRET two")
CHATS = {
    "plain": [Q1, reply("Aone"), Q2, reply("Atwo"), Q1, reply("Athree")],
    "system": [SYSTEM, Q1, reply("Aone"), Q2, reply("Atwo")],
    "reasoning": [Q1, reply("Aone", "Rone"), Q2, reply("Atwo"), Q1, reply("Athree", "Rthree")],
    "typed": [Q1, reply("<think>\nRone\n</think>\n\nAone"), Q2, reply("<think>Rtwo</think>Atwo")],
    "calls": [Q1, reply("", port="Pone1"), result("Pone1"), reply("Aone"), Q2, reply("Atwo")],
    "text and call": [Q1, reply("Aone", port="Pone1"), result("Pone1"), reply("Atwo")],
    "agent": [
        *(Q1, reply("", "Rone", "Pone1"), result("Pone1")),
        *(reply("", "Rtwo", "Ptwo2"), result("Ptwo2"), reply("Aone", "Rthree")),
        *(Q2, reply("", port="Plast")),
    ],
}


def words(message):
    """What a message of the assistant says: its Answer, its Reasoning and its call's Port."""
    return re.findall(r"\b[ARP](?:one|two|three|last)\d?", json.dumps(message).replace("\\n", " "))


def tokenizer_for(source, stops):
    """Bytes, the template's tags, and one token for two line breaks as in real vocabularies."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: number for number, piece in enumerate([*alphabet, "ĊĊ"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tags = re.findall(r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+[|｜]>|</?think>", source)  # noqa: RUF001
    backend.add_tokens(sorted({"<s>", "</s>", *stops, *tags}))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return TextTokenizer("test", backend.to_str(), special, {"default": source}, True)


class Server:
    """What transformers makes of a conversation, in the form that the template takes."""

    def __init__(self, name, reference, tools, options):
        self.name, self.reference, self.tools, self.options = name, reference, tools, options

    def text(self, messages, prompt=False):
        return self.reference.apply_chat_template(
            [self._formed(json.loads(json.dumps(message))) for message in messages],
            self.tools,
            add_generation_prompt=prompt,
            tokenize=False,
            **self.options,
        )

    def loses_part_of(self, messages):
        """Whether the template fails, or lacks a call or reasoning even in the newest turn."""
        try:
            texts = [self.text(messages[: index + 1]) for index in range(len(messages))]
        except (jinja2.TemplateError, TypeError):
            return True
        return any(
            word not in text
            for message, text in zip(messages, texts, strict=True)
            for word in words(message)
            if word[0] != "A"
        )

    def _formed(self, message):
        if re.match("idefics|smolvlm|llava", self.name):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.name.startswith("inkling") and not message["content"]:
            del message["content"]
        if re.fullmatch(r"deepseekv3(_v[2456])?", self.name):
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        # These take reasoning only as a server's parser hands it back.
        if re.match("deepseekv4|laguna_v[34]|qwen3_8", self.name) and (
            typed := re.fullmatch(r"<think>\s*(\w+)\s*</think>\s*(\w+)", message["content"])
        ):
            return reply(typed[2], typed[1])
        return message


def check(name, server, stops, messages, examples):
    """Assert the rule for one conversation."""
    reference, unexplained = server.reference, [e.labels.tolist() for e in examples]
    stop_ids = reference.convert_tokens_to_ids([*stops, "</s>"])
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        prompt = server.text(messages[:index], prompt=True)
        seen = reference.encode(prompt, add_special_tokens=False)
        (labels,) = [
            labels
            for example, labels in zip(examples, unexplained, strict=True)
            if example.input_ids[: len(seen)].tolist() == seen and labels[len(seen)] != -100
        ]
        end = next(at for at in range(len(seen), len(labels)) if labels[at] in stop_ids) + 1
        assert -100 not in labels[len(seen) : end]
        written = reference.decode(labels[len(seen) : end])
        labels[len(seen) : end] = [-100] * (end - len(seen))

        said = words(message)
        if re.match("llama3_|muse_glimmer", name) and "tool_calls" in message:  # It has no text.
            said = [word for word in said if word[0] != "A"]
        assert all(word in written for word in said), (said, written)
        assert "SECRET" not in written
        if re.search(r"<think>\s*$", prompt):
            assert written.count("</think>") == 1, written
            assert "<think>" not in written
        newest = server.text(messages[: index + 1])
        if newest.startswith(prompt) and all(word in newest[len(prompt) :] for word in said):
            expected = re.split("|".join(map(re.escape, [*stops, "</s>"])), newest[len(prompt) :])[
                0
            ]
            found = written.removesuffix(reference.decode(reference.encode(written)[-1:]))
            if prompt.endswith("<think>"):  # A typed block must not open it a second time.
                expected = expected.removeprefix("<think>\n").removeprefix("<think>")
            if prompt.endswith("<think>") and "</think>" not in expected:  # It is left open.
                expected = "\n</think>\n\n" + expected
            is_nested = expected.count("</think>") > 1
            assert is_nested or found in (expected, re.sub(r"<think>\s*</think>\s*", "", expected))
    assert {label for labels in unexplained for label in labels} == {-100}


@pytest.mark.parametrize("name", NAMES)
def test_labels_are_what_a_served_model_writes(name, as_transformers, write, load):
    source = (FOLDER / f"{name}.jinja").read_text("utf-8")
    stops = next(tokens for pattern, tokens in STOPS.items() if re.match(pattern, name))
    tokenizer = tokenizer_for(source, stops)
    reference, checked = as_transformers(tokenizer), set()
    for kind, messages in CHATS.items():
        tools = [TOOL] if any("tool_calls" in message for message in messages) else None
        path, options = write(f"{kind}.jsonl", [{"messages": messages, "tools": tools}]), {}
        try:
            data, refusal = load(path, tokenizer, max_length=20_000), ""
        except DataError as error:
            refusal = str(error)
        if advice := re.search(r"template_options=\{(\w+): (\w+)\}", refusal):
            options = {advice[1]: advice[2] == "true" or advice[2]}
            data = load(path, tokenizer, max_length=20_000, template_options=options)
        server = Server(name, reference, tools, options)
        if refusal and not advice:
            assert server.loses_part_of(messages), refusal
        else:
            check(name, server, stops, messages, list(data.train))
            checked.add(kind)
    assert checked >= {"plain", "typed"}
