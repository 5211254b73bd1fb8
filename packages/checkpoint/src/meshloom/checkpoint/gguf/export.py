"""One trained model's GGUF files."""

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import Keys
from transformers import AutoTokenizer

from meshloom.checkpoint.gguf import adapter, llama_cpp, modelfile
from meshloom.checkpoint.gguf.architectures import architecture_of
from meshloom.checkpoint.gguf.file_types import OWN_TYPES
from meshloom.checkpoint.gguf.tensors import GgufTensor, Metadata, write_gguf
from meshloom.checkpoint.gguf.vocabulary import vocabulary
from meshloom.core import api

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})

_log = logging.getLogger("meshloom")


class GgufExport:
    """Writes a model, or its adapter, in any of GGUF's types."""

    def __init__(self, model: api.ServedModel) -> None:
        self.model = model
        self.architecture = architecture_of(model.config, model.tensors)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(
            model.tokenizer_folder, trust_remote_code=False
        )

    def write(self, path: Path, kind: str) -> None:
        """Write `path`, and beside it the Modelfile and any base that an adapter needs."""
        if not self.model.adapter:
            self._write_modelfile(path, None)
            self.write_model(path, kind)
            return
        if kind not in OWN_TYPES:
            raise api.UserError(f"An adapter can be {', '.join(OWN_TYPES)}, and not {kind}.")
        self.write_adapter(path, kind)
        if self.model.ships_base:
            base = path.with_name(f"{path.stem}-base.gguf")
            _log.info("The adapter's base is not model.source as it is stored: exporting it too.")
            self._write_modelfile(base, path)
            self.write_model(base, kind)
        else:
            _log.info("llama.cpp takes an adapter's template and stop tokens from its base's file.")

    def write_model(self, path: Path, kind: str) -> None:
        """Write the whole model, which for an adapter is its base."""
        if kind not in OWN_TYPES:
            exact = path.with_name(f".{path.name}.f32")
            self.write_model(exact, "f32")
            llama_cpp.quantize(exact, path, kind)
            exact.unlink()
            return
        architecture = self.architecture
        metadata = architecture.metadata() | self._vocabulary | self._templates()
        write_gguf(path, architecture.name, metadata, self._tensors, kind)

    def write_adapter(self, path: Path, kind: str) -> None:
        assert self.model.adapter
        metadata, tensors = adapter.lora(self.model.adapter, self.architecture)
        write_gguf(path, self.architecture.name, metadata, tensors, kind)

    @cached_property
    def _tensors(self) -> list[GgufTensor]:
        return self.architecture.tensors()

    @cached_property
    def _vocabulary(self) -> Metadata:
        size, name = self.architecture.vocabulary, self.architecture.name
        return vocabulary(self.model, self.tokenizer, size, name)

    def _templates(self) -> Metadata:
        """The chat templates, each beginning with the variables that training gave it."""
        own, options = self.tokenizer.chat_template, self.model.template_options
        preamble = "".join(
            f"{{% set {name} = {_literal(value)} %}}{{{{ '' }}}}" for name, value in options.items()
        )
        named = dict(own) if isinstance(own, dict) else {"default": own}
        default = {Keys.Tokenizer.CHAT_TEMPLATE: preamble + named.pop("default")}
        others = {
            Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): preamble + text
            for name, text in named.items()
        }
        return default | others | {Keys.Tokenizer.CHAT_TEMPLATES: list(named) or None}

    def _write_modelfile(self, model: Path, lora: Path | None) -> None:
        layout = modelfile.infer_layout(self._render) if self.model.chat else None
        if self.model.chat and not layout:
            _log.warning("The chat template has no form that Ollama runs, so it gets no Modelfile.")
            return
        stops = self.tokenizer.convert_ids_to_tokens(list(self.model.stop_ids))
        text = modelfile.modelfile(model.name, lora.name if lora else None, layout, stops)
        model.with_name("Modelfile").write_text(text, "utf-8")

    def _render(self, turns: modelfile.Turns) -> str:
        """A prompt, without the start token if Ollama adds that."""
        prompt: str = self.tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in turns],
            tokenize=False,
            add_generation_prompt=True,
            **self.model.template_options,
        )
        keys = self._vocabulary
        start = keys[Keys.Tokenizer.LIST][keys[Keys.Tokenizer.BOS_ID]]
        return prompt.removeprefix(start) if keys[Keys.Tokenizer.ADD_BOS] else prompt


def _literal(value: Any) -> str:
    """JSON data as a Jinja expression."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str):  # llama.cpp's Jinja has no escape for the other control codes
        return f'"{value.translate(_ESCAPES)}"'
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)
