"""Undoes what a row has spelled out that the template would write a second time."""

import re

from meshloom.data.text.chat.template import REASONING_KEYS, ChatTemplate, Message, Tools
from meshloom.data.text.chat.turns import split_reasoning


def written_once(template: ChatTemplate, message: Message) -> list[Message]:
    """Return a message without the tags that the template adds: several, for several results."""
    role, content = message["role"], message["content"]
    if role == "tool" and content.lstrip().startswith("<") and (tags := template.result_tags):
        opening, closing = map(re.escape, tags)
        if content.lstrip().startswith(tags.opening) and content.rstrip().endswith(tags.closing):
            inside = content.strip()[len(tags.opening) : -len(tags.closing)]
            results = re.split(rf"{closing}\s*{opening}", inside)
            return [{**message, "content": result.strip("\n")} for result in results]
    if role == "assistant" and REASONING_KEYS[0] not in message and template.nests_reasoning:
        assert template.reasoning_tags
        if typed := split_reasoning(content, template.reasoning_tags):
            reasoning = dict.fromkeys(REASONING_KEYS, typed[0]) if typed[0] else {}
            return [{**message, "content": typed[1], **reasoning}]
    return [message]


def lists_tools(messages: list[Message], tools: Tools) -> bool:
    """Return whether the system message has the definition of each tool already, as JSON."""
    if not tools or messages[0]["role"] != "system":
        return False
    system = messages[0]["content"]
    listed = set(re.findall(r"""["']name["']\s*:\s*["']([^"']+)["']""", system))
    is_schema = re.search(r"""["'](parameters|input_schema)["']\s*:""", system)
    names = (tool["function"].get("name") for tool in tools if isinstance(tool["function"], dict))
    return bool(is_schema) and all(isinstance(name, str) and name in listed for name in names)
