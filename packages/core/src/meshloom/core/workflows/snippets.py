"""The Python in a model card, which loads the export and uses it."""

import json
import sys
from typing import NamedTuple

from meshloom.core import api
from meshloom.core.model.heads.config import CLASS_ENDING
from meshloom.core.model.published import wrapper_class
from meshloom.core.setup.trained_model import TrainedModel


class Usage(NamedTuple):
    """What a kind of model is for, and how it is called."""

    task: str
    """The Hub's `pipeline_tag`."""
    model_class: str
    """The class of transformers that loads it."""
    code: str
    """Statements that use `model` and `tokenizer`, and print a result."""


class Snippet(NamedTuple):
    """A whole program, if there is one for this export, and the Hub's name for its task."""

    task: str
    code: str | None


_CHAT = """\
messages = [{"role": "user", "content": CONTENT}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)
"""
_RAW_TEXT = (
    'inputs = tokenizer("Once upon a time", return_tensors="pt", return_token_type_ids=False)\n'
)
_GENERATE = """\
output = model.generate(**inputs, max_new_tokens=32)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"""


def _generator(trained: TrainedModel) -> Usage:
    facts = trained.home.facts() if trained.home else {}
    is_chat = facts.get("chat", "chat_template.jinja" in trained.checkpoint.manifest.files)
    has_tower = isinstance(trained.setup.spec.family, api.VisionFamily)
    content = '[{"type": "text", "text": "Hello!"}]' if has_tower else '"Hello!"'
    code = (_CHAT.replace("CONTENT", content) if is_chat else _RAW_TEXT) + _GENERATE
    if has_tower:
        return Usage("image-text-to-text", "AutoModelForImageTextToText", code)
    wrapper = str(wrapper_class(trained.setup.spec) or "")  # any text of the source's config
    return Usage(
        "text-generation", wrapper if wrapper.isidentifier() else "AutoModelForCausalLM", code
    )


_SHIPPED_BASE = 'f"{path}/base"'
_TEXT = 'inputs = tokenizer("Hello!", return_tensors="pt", return_token_type_ids=False)\n'
_EXCHANGE = """\
messages = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi."}]
inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")
"""
_READING = {
    "single_label": "print(model.config.id2label[scores.argmax().item()])\n",
    "multi_label": "print([name for n, name in model.config.id2label.items() if scores[n] > 0])\n",
}


def _scorer(trained: TrainedModel) -> Usage:
    head, facts = trained.setup.spec.score_head, trained.home.facts() if trained.home else {}
    assert head
    code = _EXCHANGE if facts.get("chat", not head.problem) else _TEXT
    code += "scores = model(**inputs).logits[0]\n"
    code += _READING.get(str(head.problem), "print(scores.tolist())\n")
    return Usage("text-classification", "AutoModelForSequenceClassification", code)


def _transformers_has_a_class(spec: api.ModelSpec) -> bool:
    """For some of its architectures, such as Gemma 4, it has none that scores."""
    homes = {one.__module__ for one in type(spec.module).__mro__}
    ending = CLASS_ENDING if spec.score_head else ""
    return any(
        name.endswith(ending)
        for home in homes
        if home.startswith("transformers.models.")
        for name in getattr(sys.modules[home], "__all__", ())
    )


def snippet(trained: TrainedModel, library: str, repository: str | None) -> Snippet:
    """The program for an export that `library` loads, from `repository` or the current folder."""
    usage = _scorer(trained) if trained.setup.spec.score_head else _generator(trained)
    if library not in ("transformers", "peft"):
        return Snippet(usage.task, None)
    path = 'path = "."  # the folder of this file, or its name on the Hub\n'
    if not _transformers_has_a_class(spec := trained.setup.spec):
        length = "" if spec.score_head else ", max_new_tokens=32"
        call = f'print(generate(".", "Hello!"{length}))  # in the folder of this file\n'
        return Snippet(usage.task, f"from meshloom.core import generate\n\n{call}")
    if repository:
        path = f"path = {json.dumps(repository)}\n"
    imports = f"from transformers import {usage.model_class}, AutoTokenizer\n"
    load = f"model = {usage.model_class}.from_pretrained(path)\n"
    if library == "peft":
        imports = f"from peft import PeftConfig, PeftModel\n{imports}"
        find, base = "source = PeftConfig.from_pretrained(path).base_model_name_or_path\n", "source"
        if spec.score_head:  # its base, with the labels' names, is in the export
            imports, find, base = imports.replace("PeftConfig, ", ""), "", _SHIPPED_BASE
            if repository:
                imports = f"from huggingface_hub import snapshot_download\n{imports}"
                path = f"path = snapshot_download({json.dumps(repository)})\n"
        load = (
            f"{find}base = {usage.model_class}.from_pretrained({base})\n"
            "model = PeftModel.from_pretrained(base, path)\n"
        )
    tokenizer = "tokenizer = AutoTokenizer.from_pretrained(path)\n"
    return Snippet(usage.task, f"{imports}\n{path}{tokenizer}{load}\n{usage.code}")
