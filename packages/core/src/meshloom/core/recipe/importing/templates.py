"""The prompt formats that other tools build in, as chat templates."""

from meshloom.core.recipe.importing.draft import Key, Rule

_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."


def _template(start: str, system: str, user: str, prompt: str, reply: str) -> str:
    """Each argument is a Jinja expression, in which `m.content` is the message's text."""
    return f"""\
{{{{- {start} -}}}}
{{%- for m in messages -%}}
  {{%- if m.role == 'system' -%}}{{{{- {system} -}}}}
  {{%- elif m.role == 'assistant' -%}}{{{{- {prompt} + {reply} -}}}}
  {{%- else -%}}{{{{- {user} -}}}}
  {{%- endif -%}}
{{%- endfor -%}}
{{%- if add_generation_prompt -%}}{{{{- {prompt} -}}}}{{%- endif -%}}
"""


_CHATML_TURN = r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'"
CHATML = _template(
    "''", _CHATML_TURN, _CHATML_TURN, r"'<|im_start|>assistant\n'", r"m.content + '<|im_end|>\n'"
)
HUMAN_ASSISTANT = _template(
    "''",
    r"'System: ' + m.content + eos_token + '\n'",
    r"'Human: ' + m.content + eos_token + '\n'",
    "'Assistant:'",
    r"m.content + eos_token + '\n'",
)
_INPUT = "(messages[0].content if messages[0].role == 'system' else '')"
ALPACA = "{#- A system message is Alpaca's input. -#}\n" + _template(
    f"(bos_token or '') + '{_TASK}' + (', paired with an input that provides further context' "
    rf"if {_INPUT} else '') + '. {_REQUEST}\n\n'",
    "''",
    rf"'### Instruction:\n' + m.content + '\n\n' + ('### Input:\n' + {_INPUT} + '\n\n' "
    f"if {_INPUT} else '')",
    r"'### Response:\n'",
    "m.content + eos_token",
)


def written(template: str) -> Rule:
    """The key stands for this template, which goes into a file beside the recipe."""

    def rule(key: Key) -> None:
        if key.draft.template not in (None, template):
            key.refuse("A run has one chat template, and this is a second", "data.chat_template")
        else:
            key.draft.template = template
            key.set("data.chat_template", "")

    return rule


def of_the_tokenizer(key: Key) -> None:
    """The key names the tool's copy of one model's template."""
    if key.draft.override("data.chat_template"):
        key.skip("Replaced by your data.chat_template")
    else:
        key.differ(
            f"The tokenizer's own template takes the place of {key.read(str)!r}. If it has none, "
            "or another, give data.chat_template. `meshloom data inspect` shows the result"
        )
