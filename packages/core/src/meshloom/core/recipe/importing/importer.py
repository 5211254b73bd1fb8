"""`meshloom import` as a function."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshloom.core import api
from meshloom.core.recipe import parsing
from meshloom.core.recipe.importing import (
    axolotl,
    deepspeed,
    llama_factory,
    llama_factory_v1,
    sources,
    training,
    trl,
)
from meshloom.core.recipe.importing.draft import Draft, KeyOutcome, Section, Table
from meshloom.core.recipe.importing.recipe_text import by_reason, recipe_text
from meshloom.core.recipe.loading import parse_recipe, with_overrides, words
from meshloom.core.recipe.other_tools import Tool, tool_of
from meshloom.core.recipe.starter import create, yaml_path
from meshloom.core.utils.console import log

_MAX_REFUSALS = 30
_TOOLS: dict[Tool, tuple[Table, Callable[[Section], Mapping[str, Any]]]] = {
    "Axolotl": (axolotl.KEYS, lambda _: axolotl.DEFAULTS),
    "LLaMA-Factory": (llama_factory.KEYS, lambda _: llama_factory.DEFAULTS),
    "LLaMA-Factory v1": (llama_factory_v1.KEYS, lambda _: llama_factory_v1.DEFAULTS),
    "TRL": (trl.KEYS, trl.defaults),
    "DeepSpeed": (deepspeed.KEYS, deepspeed.defaults),
}
"""Each tool's rules, and its defaults for a file."""


@dataclass(frozen=True)
class ImportedRecipe:
    """The recipe file that `import_recipe` wrote, and what became of each key of the configs."""

    path: Path
    tool: str
    outcomes: tuple[KeyOutcome, ...]


def import_recipe(
    files: Sequence[str | Path] | str | Path,
    overrides: Sequence[str] = (),
    output: str | Path = "recipe.yaml",
    *,
    nproc: int | None = None,
    ignore: Sequence[str] = (),
) -> ImportedRecipe:
    """Write a commented recipe from a config of Axolotl, LLaMA-Factory, TRL or DeepSpeed.

    A key that would change the result raises `UserError`, and then nothing is written.

    Args:
        files: The config, with any DeepSpeed JSON or dataset_info.json that it needs.
        overrides: `key=value` for the recipe. They come after all that is imported.
        output: A new YAML file. A prompt format goes into a new .jinja file beside it.
        nproc: The devices that the run had, since the configs give one device's batch.
        ignore: Keys to import without, as the error names them.
    """
    path, names = yaml_path(output), words(files)
    tool, file, given, companions = _sorted_files(names)
    draft = Draft(with_overrides({}, overrides), frozenset(words(ignore)), nproc, companions)
    _translate(tool, Section(draft, file, given).without_ignored())
    _check_outcomes(draft, file)
    template = path.with_suffix(".jinja")
    writes_template = draft.template is not None and not draft.override("data.chat_template")
    if writes_template:
        draft.settings["data.chat_template"] = os.fspath(template)
    values = with_overrides(_values(draft), overrides)
    try:
        parse_recipe(values)
    except api.UserError as error:
        raise api.UserError(
            f"{file} gives no valid recipe. {error}{_blame(draft, error)}"
        ) from None
    create(path, recipe_text(values, draft, tool, names))
    if writes_template:
        try:
            create(template, draft.template or "")
        except (api.UserError, api.RunError):
            path.unlink()
            raise
    for difference in by_reason(draft.outcomes, "differs"):
        log.warning("%s", difference)
    return ImportedRecipe(path, tool, tuple(dict.fromkeys(draft.outcomes)))


def _sorted_files(names: list[str]) -> tuple[Tool, Path, dict[str, Any], dict[str, Path]]:
    """Return the main config's tool, its path and its values, and the files that go with it."""
    found: dict[str, tuple[Path, dict[str, Any], Tool | None]] = {}
    for file in (Path(name).expanduser() for name in names):
        values = parsing.read_file(file, "the file")
        if not isinstance(values, dict):
            raise api.UserError(f"{file} is no config: it should hold keys with their values.")
        role = _role(file, values)
        if role in found:
            raise api.UserError(
                f"{found[role][0]} and {file} are of one kind. Import one run at a time."
            )
        found[role] = file, values, tool_of(values)
    main = "trainer" if "trainer" in found else "deepspeed"
    file, values, tool = found.pop(main, (Path(), {}, None))
    if tool is None:
        raise api.UserError("Name a config of Axolotl, LLaMA-Factory, TRL or DeepSpeed.")
    if "dataset_info" in found and tool != "LLaMA-Factory":
        raise api.UserError(f"{found['dataset_info'][0]} goes only with LLaMA-Factory's config.")
    if "deepspeed" in found:
        values["deepspeed"] = os.fspath(found["deepspeed"][0])
    return tool, file, values, {role: one[0] for role, one in found.items()}


def _role(file: Path, values: Mapping[str, Any]) -> str:
    places = {"file_name", "hf_hub_url", "ms_hub_url", "script_url", "cloud_file_name"}
    if any(isinstance(entry, dict) and places & entry.keys() for entry in values.values()):
        return "dataset_info"
    if tool := tool_of(values):
        return "deepspeed" if tool == "DeepSpeed" else "trainer"
    if "distributed_type" in values:
        raise api.UserError(f"{file} is accelerate's. Leave it out, and give its ranks as --nproc.")
    raise api.UserError(
        f"{file} is no config of Axolotl, LLaMA-Factory, TRL or DeepSpeed: it has none of the keys "
        "base_model, model_name_or_path, zero_optimization and train_batch_size."
    )


def _translate(tool: Tool, file: Section) -> None:
    table, defaults = _TOOLS[tool]
    try:
        replace(file, defaults=defaults(file)).translate(table)
        file.draft.finish()
        training.settle(file.draft)
    except (OSError, OverflowError) as error:
        raise api.UserError(
            f"{file.file} has a value that cannot be used: {str(error)[:200]}"
        ) from None


def _check_outcomes(draft: Draft, file: Path) -> None:
    if unused := sorted(draft.ignored - {one.key for one in draft.outcomes if not one.is_default}):
        raise api.UserError(f"--ignore names {api.listing(unused)}, which {file} does not have.")
    if refusals := by_reason(draft.outcomes, "refused"):
        more = len(refusals) - _MAX_REFUSALS
        lines = [line[:1000] for line in refusals[:_MAX_REFUSALS]] + [f"And {more} more."] * (
            more > 0
        )
        raise api.UserError(
            "\n  ".join([f"{file} has keys that would change the result:", *lines])
            + "\nTo import it without a key, add --ignore KEY."
        )


def _blame(draft: Draft, error: api.UserError) -> str:
    """Name the keys from which the recipe key in a message came."""
    path = str(error).partition(" ")[0].rstrip(":")
    keys = dict.fromkeys(one.key for one in draft.origins(path) if not one.is_default)
    return f" It comes from {api.listing(keys)}." if keys else ""


def _values(draft: Draft) -> dict[str, Any]:
    """The draft's settings as a recipe's nested sections."""
    values: dict[str, Any] = {}
    # An empty section comes before the keys that go into it.
    for path, value in sorted(draft.settings.items(), key=lambda item: item[1] != {}):
        *parents, last = path.split(".")
        section = values
        for name in parents:
            section = section.setdefault(name, {})
            if not isinstance(section, dict):
                raise api.UserError(
                    f"Two keys of the config set {'.'.join(parents[:2])}. Keep one."
                )
        section[last] = copy.deepcopy(value)
    if "data" in values:
        values["data"] = sources.as_data_section(values["data"])
    return values
