"""GGUF as a checkpoint format. Every source is offered to it, so it imports its parts late."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor

from meshloom.checkpoint.gguf import llama_cpp
from meshloom.checkpoint.gguf.file_types import FILE_TYPES, THROUGH_LLAMA_QUANTIZE
from meshloom.core import api


class Gguf(api.ServingFormat):
    """llama.cpp's format: one file with the weights, the tokenizer and the chat template."""

    def claims(self, source: str) -> bool:
        path = Path(source).expanduser()
        return path.suffix == ".gguf" and path.is_file()

    def build(self, source: str) -> api.StoredModel:
        raise api.UserError(
            f"{source} is a GGUF file, which meshloom only writes. Give the model or the run that "
            "it was made from."
        )

    def check_options(self, quantize: str | None, verify: bool) -> None:
        if not (find_spec("gguf") and find_spec("transformers")):
            raise api.UserError('GGUF needs the gguf package. Run: pip install "meshloom[gguf]"')
        if quantize in THROUGH_LLAMA_QUANTIZE:
            llama_cpp.find("llama-quantize", f"--quantize {quantize}")
        elif quantize and quantize not in FILE_TYPES:
            raise api.UserError(f"--quantize {quantize!r} is not one of {', '.join(FILE_TYPES)}.")
        if verify:
            llama_cpp.find("llama-server", "--verify")

    def write_file(self, model: api.ServedModel, path: Path, quantize: str) -> None:
        from meshloom.checkpoint.gguf.export import GgufExport

        GgufExport(model).write(path, quantize)

    def verify(
        self, model: api.ServedModel, path: Path, quantize: str, logits: Callable[[Tensor], Tensor]
    ) -> None:
        from meshloom.checkpoint.gguf.export import GgufExport
        from meshloom.checkpoint.gguf.verify import verify

        verify(GgufExport(model), path, quantize, logits)
