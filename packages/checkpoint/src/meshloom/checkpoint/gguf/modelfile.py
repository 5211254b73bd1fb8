"""Ollama's Modelfile. Its template is in Go's syntax, and is inferred from the Jinja one."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jinja2 import TemplateError

from meshloom.core import api

Turns = Sequence[tuple[str, str]]

_SYSTEM, _QUESTION, _ANSWER = ("system", "Sys0x"), ("user", "Ask1x"), ("assistant", "Say2x")
_NEXT = "user", "Ask3x"


@dataclass(frozen=True)
class ChatLayout:
    """The fixed texts between the messages of a conversation."""

    opening: str
    """Before the first question, if no system message comes first."""
    system: tuple[str, str]
    """Around a system message, up to the first question."""
    answer: tuple[str, str]
    """Around an earlier answer, from the end of one question to the start of the next."""
    closing: str
    """After the last question."""

    def go_template(self) -> str:
        system, answer = ("{{ .Content }}".join(map(_text, p)) for p in (self.system, self.answer))
        return (
            '{{ range $i, $_ := .Messages }}{{ if eq .Role "system" }}'
            f'{system}{{{{ else if eq .Role "assistant" }}}}{answer}'
            f"{{{{ else }}}}{{{{ if eq $i 0 }}}}{_text(self.opening)}{{{{ end }}}}"
            f"{{{{ .Content }}}}{{{{ end }}}}{{{{ end }}}}{_text(self.closing)}"
        )

    def render(self, turns: Turns) -> str:
        """What Ollama makes of `go_template`."""
        around = {"system": self.system, "assistant": self.answer}
        body = "".join(text.join(around.get(role, ("", ""))) for role, text in turns)
        return ("" if turns[0][0] in around else self.opening) + body + self.closing


def _text(text: str) -> str:
    """`text` in a form that neither Go's templates nor the Modelfile take for syntax."""
    if re.fullmatch(r"[\n !#-z|~]*", text):
        return text
    escaped = (c if re.match(r"[ !#-\[\]-~]", c) else f"\\U{ord(c):08x}" for c in text)
    return '{{ "' + "".join(escaped).replace("\\U0000000a", "\\n") + '" }}'


def infer_layout(render: Callable[[Turns], str]) -> ChatLayout | None:
    """Return the layout of `render`'s prompts, or None if they do not hold the messages."""

    def between(*turns: tuple[str, str]) -> list[str] | None:
        try:
            found = re.fullmatch("(.*)".join(["", *(t for _, t in turns), ""]), render(turns), re.S)
        except TemplateError:
            return None
        return list(found.groups()) if found else None

    if not (one := between(_QUESTION)):
        return None
    # A template that takes no system message gets it as the start of the question.
    system = between(_SYSTEM, _QUESTION) or [one[0], "\n\n"]
    two = between(_QUESTION, _ANSWER, _NEXT) or ["", one[1], one[0]]
    layout = ChatLayout(one[0], (system[0], system[1]), (two[1], two[2]), one[1])
    longer = [_QUESTION, _ANSWER, _NEXT, ("assistant", "Say4x"), ("user", "Ask5x")]
    for turns, what in ((longer, "several turns"), ([_SYSTEM, *longer], "a system message")):
        if between(*turns) is None or layout.render(turns) != render(turns):
            logging.getLogger("meshloom").warning(
                "The Modelfile's template differs from the trained one for a long chat with %s. "
                "llama.cpp runs the trained one.",
                what,
            )
            break
    return layout


def modelfile(
    model: str, adapter: str | None, layout: ChatLayout | None, stops: Sequence[str]
) -> str:
    """The Modelfile of GGUF files that lie beside it. Without a `layout`, prompts pass as is."""
    for name in filter(None, (model, adapter)):
        if not name.isprintable() or '"' in name or name == "Modelfile":
            raise api.UserError(f"A Modelfile cannot name the file {name!r}. Choose another name.")
    lines = [f'FROM "./{model}"', *([f'ADAPTER "./{adapter}"'] if adapter else [])]
    lines.append(f'TEMPLATE """{layout.go_template() if layout else "{{ .Prompt }}"}"""')
    # The file's own stop tokens end a reply too, so one that cannot be spelled here is left out.
    spelled = [stop for stop in stops if json.dumps(stop, ensure_ascii=False) == f'"{stop}"']
    return "\n".join([*lines, *(f'PARAMETER stop "{stop}"' for stop in spelled), ""])
