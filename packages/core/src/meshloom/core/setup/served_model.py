"""A trained model as a serving format, such as GGUF, is given it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meshloom.core import api
from meshloom.core.recipe import registry
from meshloom.core.recipe.loading import NO_DATA
from meshloom.core.setup.trained_model import TrainedModel
from meshloom.core.utils.console import log


@contextmanager
def served_model(
    trained: TrainedModel, adapter: bool, ships_base: bool
) -> Iterator[api.ServedModel]:
    """Yield the merged model, or with `adapter` the base and its adapter apart."""
    spec, tensors = trained.setup.spec, trained.parameters
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, content in trained.checkpoint.other_files().items():
            (folder / name).write_bytes(content)
        if spec.adapter and adapter:
            spec.adapter.save(tensors, folder, "")
            tensors = {name: tensor for name, tensor in tensors.items() if name not in spec.added}
        elif spec.adapter:
            tensors = spec.adapter.merge(tensors)
        if idle := tuple(f"{name}." for name in spec.family.anatomy.idle):
            log.info("Only the language model is exported, without the source's towers.")
        options = getattr(trained.setup.recipe.data, "template_options", {})
        files = registry.DATA.load("files")
        data = files.model_validate({"train": NO_DATA, "template_options": options})
        tokenizer = data.tokenizer(api.DataContext(scratch))
        yield api.ServedModel(
            config=spec.config if adapter else trained.config,
            tensors={name: t for name, t in tensors.items() if not name.startswith(idle)},
            tokenizer=tokenizer,
            tokenizer_folder=folder,
            template_options=options,
            stop_ids=trained.generation_config["eos_token_id"],
            chat=not trained.home or bool(trained.home.facts().get("chat", True)),
            adapter=folder if adapter else None,
            ships_base=ships_base,
        )
