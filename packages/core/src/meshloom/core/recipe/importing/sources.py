"""Rules for where the data lies, which the trainers describe as `datasets` does."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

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
    """A split, which may name only some of its rows, as `train[:10%]` does."""
    text, target = key.read(str), key.section.target
    share = re.fullmatch(r"\w+\[0?:(\d{1,3})%\]", text)
    count = re.fullmatch(r"\w+\[0?:(\d{1,15})\]", text)
    is_alone = len(key.root.get("datasets") or [None]) == 1 and not key.root.get("test_datasets")
    if "[" not in text or (share and share[1] == "100"):
        key.skip("Part of the data's path")
    elif count:
        row_cap(
            key,
            int(count[1]),
            [key.section.get("path") or key.root.get("dataset_name") or "the data"],
        )
    elif share and is_alone and target == "data.train.0":
        key.draft.share_of_epoch = int(share[1]) / 100
        key.differ(
            f"The rows are drawn from all the data, and not from its first {share[1]}%. "
            "The run has as many steps"
        )
    else:
        key.refuse("meshloom cannot take a slice of a data set", f"data.{target.split('.')[1]}")


def row_cap(key: Key, cap: int, paths: Iterable[Any]) -> None:
    """A limit on the rows of each source, which is harmless if they have no more."""
    own = key.draft.override("data.train")
    for path in paths if own is None else [own]:
        rows = local_rows(path)
        if rows is None or len(rows) > cap:
            has = "may have more" if rows is None else f"has {len(rows):,}"
            key.refuse(f"meshloom cannot stop at {cap:,} rows, and {path} {has}")
            return
    key.skip("The data has no more rows than that")


def drawn_rows(key: Key) -> None:
    """A source of which so many rows are drawn at random. It becomes a share of the mixture."""
    draft, role = key.draft, key.section.target.split(".")[1]
    draft.drawn[key.section.target] = key.read(PositiveInt)

    def weigh() -> None:
        paths = paths_of(draft, "train")
        rows = {source: len(local_rows(path) or ()) for source, path in paths.items()}
        if role != "train" or not (rows and all(rows.values())):
            key.refuse("meshloom draws rows only from local JSON for training", f"data.{role}")
            return
        counts = {source: draft.drawn.get(source, count) for source, count in rows.items()}
        draft.settings |= {f"{source}.weight": count for source, count in counts.items()}
        draft.share_of_epoch = sum(counts.values()) / sum(rows.values())
        key.differ("The source has that share of the examples, and other rows in each epoch")

    draft.last.append(weigh)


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
    for role, found in lists.items():
        short = [one["path"] if len(one) == 1 else one for one in found]
        data[role] = short[0] if len(short) == 1 and not isinstance(short[0], dict) else short
    return {key: data[key] for key in dict.fromkeys([*lists, *data])}
