"""Count the stock example configs of Axolotl and LLaMA-Factory that import into a valid recipe.

python benchmarks/import_share.py AXOLOTL_CHECKOUT LLAMA_FACTORY_CHECKOUT [--list]
"""

import argparse
import collections
import contextlib
import logging
import re
import tempfile
from pathlib import Path

import yaml

from meshloom.core import api, import_recipe, load_recipe

_OTHER_LOSSES = "reward_model process_reward_model diffusion use_eaft use_eaft_loss use_dft_loss"
_UNREAD_FORMS = r"aqlm|nvfp4"
_WITH_IMAGES = r"qwen3[-_]?vl|smolvlm|idefics3"


def out_of_scope(config: dict) -> str | None:
    """Judged by the file alone, and not by what importing it says."""
    model = config.get("base_model") or config.get("model_name_or_path") or config.get("model")
    data = {"datasets", "pretraining_dataset", "dataset", "train_dataset"} & config.keys()
    if not (model and data):
        return "no training run"
    is_ours = config.get("rl") in (None, "dpo", "ipo", "simpo")
    is_ours &= config.get("stage") in (None, "sft", "pt", "dpo")
    if not is_ours or any(map(config.get, [*_OTHER_LOSSES.split(), "use_asft_loss"])):
        return "another objective"
    if re.search(_UNREAD_FORMS, model, re.I):
        return "a quantised form that is not read"
    has_media = config.get("processor_type") or re.search(
        "vl|multimodal", str(config.get("template"))
    )
    has_media = has_media or "multimodal" in config.get("train_dataset", "")
    if has_media and not re.search(_WITH_IMAGES, model, re.I):
        return "another vision or audio model"
    return None


def leaves(value: object, prefix: str = "") -> list[str]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not (isinstance(value, dict) and value):
        return [prefix]
    return [leaf for key, child in value.items() for leaf in leaves(child, f"{prefix}{key}.")]


def measure(output: Path, listing: bool) -> collections.Counter:
    counts = collections.Counter()
    for at, file in enumerate(sorted(Path("examples").rglob("*.y*ml"))):
        config = yaml.safe_load(file.read_text())
        if reason := out_of_scope(config):
            counts[f"left out: {reason}"] += 1
            continue
        counts["in scope"] += 1
        try:
            result = import_recipe(file, output=output / f"{at}.yaml", nproc=8)
        except api.UserError as error:
            if listing:
                print(" ".join(str(error).splitlines()[:-1] or [str(error)]))
            continue
        load_recipe([result.path])
        counts["imported"] += 1
        text = result.path.read_text()
        told = [f"{one.key}." for one in result.outcomes if one.key in text]
        counts["keys that the recipe does not mention"] += sum(
            not any(leaf.startswith(key) or key.startswith(leaf) for key in told)
            for leaf in leaves(config)
        )
        differing = {
            one.key.rpartition(".")[2] for one in result.outcomes if one.outcome == "differs"
        }
        counts["imported with no difference"] += not differing
        counts.update(f"differs in {key}" for key in differing if listing)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument("--list", action="store_true", help="Show the refusals and differences.")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    total = collections.Counter()
    for checkout in arguments.checkouts:
        with tempfile.TemporaryDirectory() as output, contextlib.chdir(checkout):
            counts = measure(Path(output), arguments.list)
        print(
            checkout, *(f"  {count:4} {what}" for what, count in sorted(counts.items())), sep="\n"
        )
        total.update(counts)
    done, count = total["imported"], total["in scope"]
    print(f"Together: {done} of {count}, {done / count:.1%}")


if __name__ == "__main__":
    main()
