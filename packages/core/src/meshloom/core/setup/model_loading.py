"""Build a run's model on this rank, and choose the weights that go into it."""

import torch

from meshloom.core import api
from meshloom.core.checkpoint.reader import MODEL, Checkpoint
from meshloom.core.distributed.context import DistContext, collective_timeout
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.distributed.rank_info import choose_accelerator
from meshloom.core.kernels.table import kernels_of
from meshloom.core.model import sources
from meshloom.core.model.calibration import Calibration
from meshloom.core.model.initial_weights import InitialWeights, initial_weights_of
from meshloom.core.model.local import LocalModel
from meshloom.core.model.parallelize import DTYPES, BuildOptions, assemble
from meshloom.core.setup.run_setup import RunSetup


def model_options(setup: RunSetup, device: torch.device) -> BuildOptions:
    train = setup.recipe.train
    _, accelerator = choose_accelerator(train.accelerator, 0)
    return BuildOptions(
        device,
        DTYPES[train.precision],
        train.compile is True,
        setup.recipe.model.dropout,
        recompute_tower=train.recompute in ("selective", "full"),
        kernels=kernels_of(type(accelerator), device) if train.fuse else None,
        offload_activations=train.offload_activations,
    )


def empty_model(setup: RunSetup, rank: int, device: torch.device) -> LocalModel:
    """Build this rank's part of the model, without values. Collective, with no `auto` left."""
    meshes = Meshes(setup.layout, rank, device.type)
    meshes.set_timeout(collective_timeout(setup.recipe.sizes.timeout))
    return assemble(setup.spec, setup.stages, meshes, model_options(setup, device))


def source_weights(setup: RunSetup) -> InitialWeights:
    """The source's weights, and random ones where it has none."""
    model, stored = setup.recipe.model, None
    if model.source and model.pretrained:
        stored = setup.stored or sources.open_model(model.source)
    seed = setup.recipe.train.seed
    return initial_weights_of(
        setup.spec, stored, strict=model.strict, seed=seed, may_grow=bool(model.new_tokens)
    )


def choose_weights(
    setup: RunSetup, checkpoint: Checkpoint | None
) -> tuple[api.Weights, str | None]:
    """Return every parameter's values, and the identity of a base that checkpoints may rely on."""
    saved = checkpoint.tensors(MODEL) if checkpoint else {}
    if checkpoint:
        _check_fit(setup, saved, checkpoint)
        codecs = setup.spec.codecs
        saved = {n: codecs[n].decoded(data) if n in codecs else data for n, data in saved.items()}
        if checkpoint.state.base_identity is None:
            return saved, None
    start, source = source_weights(setup), setup.recipe.model.source
    if checkpoint and start.identity != checkpoint.state.base_identity:
        raise api.UserError(
            f"The checkpoint {checkpoint.location} holds only what was trained, and the weights of "
            f"{source} are not those that it was trained on. Restore the original model."
        )
    relies_on_base = start.complete and not all(weight.is_own for weight in setup.params)
    return {**start.weights, **saved}, start.identity if relies_on_base else None


def run_initializers(
    setup: RunSetup, weights: api.Weights, data: api.Examples, ranks: DistContext
) -> api.Weights:
    """Let the transforms change the values that a new run starts from."""
    for initializer in setup.spec.initializers:
        observer = Calibration(setup.spec, weights, data, ranks.device, ranks.heartbeat)
        context = api.InitContext(weights, setup.recipe.train.seed, observer)
        weights = {**weights, **initializer(context)}
    return weights


def _check_fit(setup: RunSetup, saved: api.Weights, checkpoint: Checkpoint) -> None:
    has_frozen = checkpoint.state.base_identity is None
    wanted = {w.name: w.held.shape for w in setup.params if w.is_own or has_frozen}
    found = {name: tensor.shape for name, tensor in saved.items()}
    if wrong := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
        shapes = (f"{n} (stored {found.get(n)}, model {wanted.get(n)})" for n in wrong)
        raise api.UserError(
            f"The checkpoint {checkpoint.location} is of another model: {api.listing(shapes, 4)}. "
            "Choose another output to start a new run."
        )
