"""LLaMA-Factory's keys for data, and the entries of its dataset_info.json."""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from meshloom.core.recipe import parsing
from meshloom.core.recipe.importing import sources, templates, training
from meshloom.core.recipe.importing.draft import Key, Rule, Table
from meshloom.core.recipe.importing.rules import (
    CACHE,
    ITS_OPTIONS,
    SPEED,
    flag,
    missing,
    one_of,
    refused,
    section,
    sets,
    to,
    unneeded,
)

INFO = "dataset_info.json"


def names_in(key: Key) -> list[str]:
    """A list, which LLaMA-Factory also takes as text with commas."""
    names = key.read(list[str] | str)
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names)]


def _datasets(role: str) -> Rule:
    def rule(key: Key) -> None:
        folder = key.section.get("dataset_dir", str)
        info = key.draft.companions.get("dataset_info") or key.section.find(f"{folder}/{INFO}")
        if folder == "ONLINE":
            entries = {name: {"hf_hub_url": name} for name in names_in(key)}
        elif info.is_file():
            entries = parsing.read_file(info, "the file")
        else:
            why = f"There is no {info}. Name your {INFO} after the config"
            key.refuse(why, f"data.{role}")
            return
        for at, name in enumerate(names_in(key)):
            if not (isinstance(entries, dict) and entries.get(name)):
                key.refuse(f"{info} does not describe {name!r}", f"data.{role}")
                continue
            own = {"file": info, "defaults": {"formatting": "alpaca"}}
            entry = key.inner(entries[name], f".{name}", target=f"data.{role}.{at}", **own)
            entry.translate(_ENTRY)
            if not any(map(entry.get, ("hf_hub_url", "file_name", "cloud_file_name"))):
                key.refuse(f"{name!r} is neither a file nor on the Hub", f"data.{role}")

    return flag(rule)


def _on_hub(key: Key) -> None:
    entry = key.section
    subset = entry.get("folder", str) or entry.get("subset", str)
    sources.locate(key, key.read(str), on_hub=True, subset=subset, split=entry.get("split", str))


def _file(key: Key) -> None:
    entry = key.section
    if entry.get("hf_hub_url") or (key.name == "file_name" and entry.get("cloud_file_name")):
        key.skip("Another place comes first")
    else:
        name = key.read(str)
        key.set("@.path", name if "://" in name else str(Path(entry.file.parent, name)))


def _formatting(key: Key) -> None:
    """Set the columns that are read if the entry names no others, and those that are not."""
    entry = key.section
    named = entry.get("columns", dict[str, Any]) or {}
    if key.value != "alpaca":
        usual = {"messages": "conversations"}
    elif key.root.get("stage") == "pt":
        usual = {"text": named.get("prompt", "instruction")}
    elif entry.get("ranking"):
        usual = {"prompt": "instruction"}
    else:
        usual = {"prompt": "instruction", "response": "output"}
    for part, column in usual.items():
        key.set(f"@.columns.{part}", named.get(part) or column)
    unread = {"system": "system", "tools": "tools", "history": "history"}
    unread |= {"input": "query"} if "columns" in entry.given else {}
    for part, name in unread.items() if "text" not in usual else ():
        if not named.get(name):  # meshloom would detect it
            key.set(f"@.columns.{part}", None)
    if "prompt" in usual and (named.get("query") or "columns" not in entry.given):
        key.differ("A row's input follows its instruction after a blank line, not a line break")


def _column(part: str) -> Rule:
    def rule(key: Key) -> None:
        if key.root.get("stage") == "pt":
            key.skip("Pretraining reads only the prompt's column, as raw text")
        else:
            key.set(f"@.columns.{part}", key.read(str))

    return rule


def _max_samples(key: Key) -> None:
    """It cuts each source, those for evaluation too, after its slice and its `num_samples`."""
    cap, settings = key.read(PositiveInt), key.draft.settings

    def cut() -> None:
        found = sources.paths_of(key.draft, "train") | sources.paths_of(key.draft, "eval")
        if key.draft.override("data.train") is not None or not found:
            key.set("data.max_rows", cap)
        for source in found:
            is_drawn = f"{source}.sample_rows" in settings
            path = f"{source}.{'sample_rows' if is_drawn else 'max_rows'}"
            if isinstance(own := settings.get(path, cap), str):
                key.refuse(f"meshloom cannot both take {own} of a source and stop at a count")
            else:
                key.set(path, min(own, cap))

    key.draft.last.append(cut)


def _cutoff(key: Key) -> None:
    """LLaMA-Factory shortens the prompt too, so it trains rows that a cut at the end would lose."""
    key.set("data.max_length", key.read(int))
    if key.section.get("stage") != "pt":
        sets(training.UNCUT)(key)


def _mixture(key: Key) -> None:
    if not str(key.section.get("mix_strategy")).startswith("interleave"):
        key.skip("The sources are not interleaved")
        return
    for at, share in enumerate(str(key.value).strip("[]").split(",")):
        key.set(f"data.train.{at}.weight", parsing.parse(share, f"the value of {key.path}"))


def _packing(key: Key) -> None:
    (ITS_OPTIONS if key.section.get("stage") == "pt" else training.PACKED_BATCH)(key)


def _template(key: Key) -> None:
    name = key.read(str)
    if key.section.get("stage") == "pt":
        key.skip("Raw text has no template")
        return
    _TEMPLATES(key)
    if name.endswith("_nothink"):
        key.set("data.template_options.enable_thinking", False)


_TEMPLATES = one_of(
    {
        "chatml": templates.written(templates.CHATML),
        "default": templates.written(templates.HUMAN_ASSISTANT),
        "alpaca vicuna empty fewshot": refused("No tokenizer has it", "data.chat_template"),
    },
    otherwise=templates.of_the_tokenizer,
)

_SAME_NAME = "prompt response history messages system tools images videos audios chosen rejected"
_ENTRY: Table = {
    "hf_hub_url": _on_hub,
    "file_name cloud_file_name": _file,
    "subset folder": unneeded("Part of the data's path"),
    "split": sources.row_slice,
    "ms_hub_url om_hub_url": unneeded("Another hub"),
    "script_url": refused("meshloom runs no loading scripts", "data.train"),
    "num_samples": to("@.sample_rows", PositiveInt),
    "formatting": one_of({"alpaca sharegpt openai": _formatting}),
    "ranking": unneeded("The shape of the rows is detected"),
    "columns": section(
        {
            **{name: _column(name) for name in _SAME_NAME.split()},
            "query": _column("input"),
            "kto_tag": _column("label"),
        }
    ),
    "tags": section(
        {
            "role_tag": sources.named("role"),
            "content_tag": sources.named("content"),
            "user_tag": sources.named("user"),
            "assistant_tag": sources.named("assistant"),
            "system_tag": sources.named("system"),
            "observation_tag": sources.named("tool"),
            "function_tag": sources.named("call"),
        }
    ),
}

KEYS: Table = {
    "dataset": _datasets("train"),
    "eval_dataset": _datasets("eval"),
    "dataset_dir": unneeded("Part of the data's path"),
    "media_dir": to("data.image_root", str),
    "max_samples": _max_samples,
    "val_size": flag(training.held_out),
    "cutoff_len": _cutoff,
    "template": _template,
    "enable_thinking": to("data.template_options.enable_thinking", bool),
    "default_system": missing("default system message but the template's"),
    "tool_format": missing("format of tool calls but the template's"),
    "train_on_prompt": training.PROMPT_LABELS,
    "mask_history": flag(sets({"data.train_on": "last"})),
    "packing neat_packing": _packing,
    "mix_strategy": one_of(
        {
            "concat": unneeded("Each example comes once an epoch"),
            "interleave_under interleave_over": refused(
                "There an epoch ends when a source runs out, and here it has as many examples as "
                "all sources",
                "train.steps",
            ),
        }
    ),
    "interleave_probs": _mixture,
    "eval_on_each_dataset": unneeded("The evaluation loss is one mean"),
    "overwrite_cache preprocessing_* tokenized_path data_shared_file_system streaming": CACHE,
    "buffer_size ignore_pad_token_for_loss": SPEED,
}
