"""Rules for where the data lies, which the trainers describe as `datasets` does."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from meshloom.core.recipe.importing.draft import Draft, Key, Rule, Section

_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_SUFFIX = re.compile(r"\.(jsonl?|csv|tsv|parquet|arrow|txt|gz|zst)$")
_PEEKED_BYTES = 64 << 20

_KNOWN_NAMES = {
    "role": "role from speaker",
    "content": "content value text",
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot ai model",
    "tool": "tool function observation function_response tool_response ipython",
    "call": "function_call tool_call",
    "reasoning": "reasoning_content thinking reasoning",
}
"""Names in a conversation that the data reader takes for each of these, with no setting."""


def known_names(key: Key, meaning: str, names: Iterable[str]) -> None:
    """A setting that says what a message's field or a role is called."""
    if unknown := [name for name in names if name not in _KNOWN_NAMES.get(meaning, "").split()]:
        key.refuse(f"meshloom does not read {unknown[0]!r} as {meaning!r}: rename it in the data")
    else:
        key.skip("The usual names of roles and fields are detected")


def named(meaning: str) -> Rule:
    return lambda key: known_names(key, meaning, [key.read(str)])


def is_on_hub(path: str) -> bool:
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not _SUFFIX.search(path)
    return bool(is_name) and not Path(path).parent.exists()


def locate(
    key: Key,
    path: str,
    *,
    on_hub: bool,
    subset: str | None = None,
    files: list[str] | str | None = None,
    split: str | None = None,
    revision: str | None = None,
) -> None:
    """Set the path of the data source that the key's section describes."""
    role = key.section.target.split(".")[1]
    names = [files] if isinstance(files, str) else files or []
    split = (split or "train").partition("[")[0]
    if not re.fullmatch(r"\w+", split):
        key.refuse(f"meshloom cannot join the splits {split!r}", f"data.{role}")
    elif on_hub:
        root = f"hf://datasets/{path}{f'@{revision}' if revision else ''}"
        folder = root if subset in (None, "default") else f"{root}/{subset}"
        whole = folder if (role, split) == ("train", "train") else f"{folder}/*{split}[-.]*"
        key.set("@.path", [f"{root}/{name}" for name in names] or whole)
    elif names:
        key.set("@.path", names)
    elif split != "train" and not _SUFFIX.search(path):
        key.set("@.path", f"{path}/**/*{split}[-.]*")
    elif re.fullmatch(r"[\w-]+", path) and not Path(path).exists():
        key.refuse(f"{path!r} is no folder here, and no OWNER/NAME on the Hub", f"data.{role}")
    else:
        key.set("@.path", path)


def dataset_path(key: Key) -> None:
    """`path`, with the other arguments of `load_dataset` beside it."""
    path, entry = key.read(str), key.section
    locate(
        key,
        path,
        on_hub=path not in _BUILDERS and is_on_hub(path),
        subset=entry.get("data_dir", str) or entry.get("name", str),
        files=entry.get("data_files", list[str] | str),
        split=entry.get("split", str),
        revision=entry.get("revision", str),
    )


def row_slice(key: Key) -> None:
    """A split, which may name only its first rows, as `train[:10%]` does."""
    text, role = key.read(str), key.section.target.split(".")[1]
    first = re.fullmatch(r"\w+\[(?:0%?)?:([1-9][0-9]{0,14})(%?)\]", text)
    files = key.section.get("data_files", list[str] | str)
    if "[" not in text or (first and first[1] + first[2] == "100%"):
        key.skip("Part of the data's path")
    elif not first:
        key.refuse("meshloom takes only the first rows of a data set", f"data.{role}")
    elif isinstance(files, list) and len(files) > 1:
        key.refuse("A slice over several files needs one glob for them", f"data.{role}")
    else:
        key.set("@.max_rows", f"{first[1]}%" if first[2] else int(first[1]))


def paths_of(draft: Draft, role: str) -> dict[str, Any]:
    """The path of each source of `data.train` or `data.eval`, by the source's recipe key."""
    found = ((re.fullmatch(rf"(data\.{role}\.\d+)\.path", key), key) for key in draft.settings)
    return {match[1]: draft.settings[key] for match, key in found if match}


def local_rows(path: Any) -> list[Any] | None:
    """The rows of a JSON or JSON Lines file, if it is here and quick to read."""
    try:
        if not (Path(path).is_file() and Path(path).stat().st_size <= _PEEKED_BYTES):
            return None
        text = Path(path).read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("["):
            return list(json.loads(text))
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    except (OSError, TypeError, ValueError, RecursionError):
        return None


def each_source(role: str, translate: Callable[[Section], None]) -> Rule:
    """A list of sections, each of which describes one source of `data.train` or `data.eval`."""

    def rule(key: Key) -> None:
        entries = key.read(list[Any])
        if not entries:
            key.skip("Left empty")
        for at, entry in enumerate(entries):
            translate(key.inner(entry or {}, f".{at}", target=f"data.{role}.{at}"))

    return rule


def as_data_section(data: dict[str, Any]) -> dict[str, Any]:
    """Turn the sources, which the rules have numbered, into the shortest lists that say it."""
    lists: dict[str, list[dict[str, Any]]] = {}
    for role in ("train", "eval"):
        for entry in data[role].values() if isinstance(data.get(role), dict) else ():
            paths = entry.pop("path", None)
            paths = paths if isinstance(paths, list) else [paths]
            lists.setdefault(role, []).extend({"path": path, **entry} for path in paths)
    entries = [entry for found in lists.values() for entry in found]
    if entries and all(one.get("columns", {}) == entries[0].get("columns") for one in entries):
        data["columns"] = entries[0]["columns"] | data.get("columns", {})
        for one in entries:
            del one["columns"]
    caps = {one.get("max_rows") for one in lists.get("train", ())}
    if len(caps) == 1 and None not in caps:  # so that it also holds for another data.train
        for one in lists["train"]:
            data["max_rows"] = one.pop("max_rows")
    for role, found in lists.items():
        short = [one["path"] if len(one) == 1 else one for one in found]
        data[role] = short[0] if len(short) == 1 and not isinstance(short[0], dict) else short
    return {key: data[key] for key in dict.fromkeys([*lists, *data])}
