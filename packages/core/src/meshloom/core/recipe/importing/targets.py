"""Spell out one of PEFT's regular expressions for `target_modules` as LoRA's patterns."""

import re

_MAX_NAMES, _MAX_LENGTH = 512, 2000
_ANY = re.compile(r"(\[\\d\]|\[0-9\]|\\d)[+*]|\.[+*]\??")
_GROUP = re.compile(r"\((?:\?:)?([^()]*)\)(\??)")
# `(mlp|self_attn).(up|q)_proj` also spells names that no decoder has, and LoRA refuses those.
_NOWHERE = re.compile(
    r"mlp\.[qkvo]_proj|self_attn\.(up|down|gate)_proj|cross_attn|_checkpoint_wrapped_module"
)


def patterns_of(expression: str) -> list[str] | None:
    """None unless the expression has only names, groups of choices, `\\d+` and `.*`."""
    pending, names = [f"({_ANY.sub('@', expression)})"], list[str]()
    for _ in range(_MAX_NAMES if len(expression) < _MAX_LENGTH else 0):
        text = pending.pop()
        if group := _GROUP.search(text):
            choices = [*group[1].split("|"), *[""] * len(group[2])]
            spelled = (text[: group.start()] + one + text[group.end() :] for one in choices)
            pending += list(spelled)[::-1]
        else:
            names.append(text.replace("\\.", ".").removeprefix("^").removesuffix("$"))
        if not pending:
            break
    if pending or not all(re.fullmatch(r"[\w.@]+", name) for name in names):
        return None
    kept = (name.replace("@", "{*}") for name in names if not _NOWHERE.search(name))
    return list(dict.fromkeys(kept)) or None
