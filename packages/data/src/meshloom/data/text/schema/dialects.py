"""How other tools spell conversations: a table for each, and the indexes that readers look in.

A path such as "source.data" leads into a part of a message, and "a|b" takes the first that is
there. Paths and the tags of parts ignore letter case and underscores.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Names = Mapping[str, tuple[str, ...]]


class PartForm(NamedTuple):
    """What a part of a message is, and the paths to its fields."""

    kind: Literal["text", "json", "reasoning", "call", "result", "image", "media", "nothing"]
    value: str = ""
    """Its text, its image, or a call's arguments. For a call without `name`, the whole call."""
    name: str = ""
    id: str = ""
    mime: str = ""
    base64: bool = False
    when: str = ""
    """A path that must hold a true value for this form to apply."""


class ToolForm(NamedTuple):
    """The paths to the definitions inside an entry of `tools`, and to the schema of each."""

    definitions: str = ""
    schema: str = ""


class RankingForm(NamedTuple):
    """A list of answers with a verdict on each: its key, and the paths within an entry."""

    key: str
    answer: str
    verdict: str
    preferred: object
    rejected: object


class Flag(NamedTuple):
    """A key that says whether a message is trained."""

    trains_if: bool = True
    any_role: bool = False
    """Whether its tool also trains a user's message that has it."""


@dataclass(frozen=True)
class Dialect:
    """One tool's names for the parts of meshloom's normal form, which is OpenAI's."""

    columns: Names = field(default_factory=dict)
    """Column names, by the key of `data.columns`."""
    roles: Names = field(default_factory=dict)
    """By the standard role. A message of the role `call` holds a tool call as JSON."""
    keys: Names = field(default_factory=dict)
    """A message's keys, by what they hold."""
    flags: Mapping[str, Flag] = field(default_factory=dict)
    exchanges: tuple[tuple[str, str], ...] = ()
    """The two keys of an item that holds a question and its answer."""
    typed: Mapping[str, PartForm] = field(default_factory=dict)
    """Parts, by their `type`."""
    keyed: tuple[tuple[str, PartForm], ...] = ()
    """Parts without a `type`, by a key that they have."""
    tools: ToolForm = field(default_factory=ToolForm)
    ranking: RankingForm | None = None


_TEXT, _MEDIA, _NOTHING = PartForm("text", "text"), PartForm("media"), PartForm("nothing")
_IMAGE = PartForm("image", "image|image_url|bytes|path|url")

OPENAI = Dialect(
    columns={
        "system": ("instructions",),
        "tools": ("functions",),
        "chosen": ("preferred_output",),
        "rejected": ("non_preferred_output",),
    },
    roles={
        "system": ("system", "developer"),
        "user": ("user",),
        "assistant": ("assistant",),
        "tool": ("tool", "function"),
    },
    keys={
        "role": ("role",),
        "content": ("content", "refusal"),
        "reasoning": ("reasoning_content", "thinking", "reasoning"),
        "calls": ("tool_calls", "function_call"),
        "name": ("name",),
        "tool_call_id": ("tool_call_id",),
    },
    flags={"weight": Flag()},
    typed={
        **dict.fromkeys(("text", "input_text", "output_text"), _TEXT),
        **dict.fromkeys(("summary_text", "reasoning_text"), _TEXT),
        **dict.fromkeys(("image", "image_url", "input_image"), _IMAGE),
        **dict.fromkeys(("audio", "audio_url", "input_audio", "video", "video_url"), _MEDIA),
        **dict.fromkeys(("file", "input_file"), _MEDIA),
        "refusal": PartForm("text", "refusal"),
        "reasoning": PartForm("reasoning", "text|reasoning|content|summary"),
        "function_call": PartForm("call", "arguments", "name", "call_id"),
        "function_call_output": PartForm("result", "output", id="call_id"),
    },
)

ANTHROPIC = Dialect(
    typed={
        "thinking": PartForm("reasoning", "thinking|text"),
        "redacted_thinking": _NOTHING,
        "tool_use": PartForm("call", "input", "name", "id"),
        "tool_result": PartForm("result", "content", id="tool_use_id"),
        "image": PartForm("image", "source.data", base64=True),
        "document": _MEDIA,
    },
    tools=ToolForm(schema="input_schema"),
)

GEMINI = Dialect(
    columns={"messages": ("contents",), "system": ("system_instruction", "systeminstruction")},
    roles={"assistant": ("model",)},
    keys={"parts": ("parts",)},
    keyed=(
        ("text", PartForm("reasoning", "text", when="thought")),
        ("text", _TEXT),
        (
            "functionCall",
            PartForm("call", "functionCall.args", "functionCall.name", "functionCall.id"),
        ),
        (
            "functionResponse",
            PartForm(
                "result",
                "functionResponse.response",
                "functionResponse.name",
                "functionResponse.id",
            ),
        ),
        (
            "inlineData",
            PartForm("image", "inlineData.data", mime="inlineData.mimeType", base64=True),
        ),
        ("fileData", PartForm("image", "fileData.fileUri", mime="fileData.mimeType")),
    ),
    tools=ToolForm("functionDeclarations", "parametersJsonSchema"),
    ranking=RankingForm("completions", "completion", "score", 1, 0),
)

BEDROCK = Dialect(
    columns={"tools": ("toolconfig",)},
    keyed=(
        ("json", PartForm("json", "json")),
        ("reasoningContent", PartForm("reasoning", "reasoningContent.reasoningText.text")),
        ("toolUse", PartForm("call", "toolUse.input", "toolUse.name", "toolUse.toolUseId")),
        ("toolResult", PartForm("result", "toolResult.content", id="toolResult.toolUseId")),
        ("image", PartForm("image", "image.source.bytes", base64=True)),
        ("image", PartForm("image", "image.source.s3Location.uri|image")),
        ("video", _MEDIA),
        ("audio", _MEDIA),
        ("document", _MEDIA),
        ("cachePoint", _NOTHING),
    ),
    tools=ToolForm("toolSpec", "inputSchema.json"),
    ranking=RankingForm("candidates", "content", "preferenceLabel", "preferred", "non-preferred"),
)

MS_SWIFT = Dialect(
    columns={"rejected": ("rejected_response", "rejected_messages")},
    roles={"call": ("tool_call",), "tool": ("tool_response",)},
    flags={"loss": Flag(), "loss_scale": Flag()},
    exchanges=(("human", "assistant"), ("user", "assistant"), ("query", "response")),
)

SHAREGPT = Dialect(
    columns={"messages": ("conversations", "conversation")},
    roles={
        "user": ("human", "prompter"),
        "assistant": ("gpt", "chatgpt", "bot", "ai"),
        "tool": ("observation", "function_response", "ipython"),
        "call": ("function_call",),
    },
    keys={"role": ("from", "speaker"), "content": ("value", "text")},
    exchanges=(("human", "gpt"), ("input", "output")),
)

LLAMA_FACTORY = Dialect(
    columns={"chosen": ("chosen_messages", "chosen_response"), "label": ("kto_tag",)},
    flags={"loss_weight": Flag(any_role=True)},
    typed={
        "text": PartForm("text", "value"),
        "reasoning": PartForm("reasoning", "value"),
        "tool_call": PartForm("call", "value|function"),
        "image_url": PartForm("image", "value"),
    },
)

AXOLOTL = Dialect(
    keys={"offsets": ("train_detail", "train_details", "training_detail", "training_details")},
    flags=dict.fromkeys(("train", "training"), Flag(any_role=True)),
)

OTHERS = Dialect(
    roles={"tool": ("environment", "tool_result")},
    keys={
        "images": ("images", "image"),
        "media": ("videos", "video", "audios", "audio"),
        "unclear_flag": ("mask",),
        "template": ("functions", "function_calls", "tools", "tool_responses"),
    },
    flags={
        "masked": Flag(trains_if=False),
        "trainable": Flag(any_role=True),
        **dict.fromkeys(("loss_mask", "step_loss_mask"), Flag()),
    },
    typed={"text": PartForm("text", "content"), "image": PartForm("image", "source.url|content")},
)

DIALECTS = (OPENAI, ANTHROPIC, GEMINI, BEDROCK, MS_SWIFT, SHAREGPT, LLAMA_FACTORY, AXOLOTL, OTHERS)


def gathered(pairs: Iterable[tuple[str, T]]) -> dict[str, tuple[T, ...]]:
    """Return the values of each key, in their order."""
    result: dict[str, tuple[T, ...]] = {}
    for key, value in pairs:
        result[key] = (*result.get(key, ()), value)
    return result


def merged(tables: Iterable[Names]) -> dict[str, tuple[str, ...]]:
    """Return the names that any of the tables has for each key."""
    return gathered((key, name) for table in tables for key in table for name in table[key])


ROLE_OF = {name: role for d in DIALECTS for role, names in d.roles.items() for name in names}
KEYS = merged(d.keys for d in DIALECTS)
FLAGS = {key: flag for d in DIALECTS for key, flag in d.flags.items()}
EXCHANGES = [keys for d in DIALECTS for keys in d.exchanges]
RANKINGS = [d.ranking for d in DIALECTS if d.ranking]
