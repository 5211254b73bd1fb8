"""Build a design's model on this rank, and choose the weights that go into it."""

import torch

from meshloom.core import api
from meshloom.core.checkpoint.reader import MODEL, Checkpoint
from meshloom.core.distributed.context import Job, patience_of
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.model import sources
from meshloom.core.model.calibration import Observer
from meshloom.core.model.initial_weights import Start, starting_weights
from meshloom.core.model.local import LocalModel
from meshloom.core.model.parallelize import DTYPES, Options, assemble
from meshloom.core.setup.run_setup import Design
from meshloom.core.training.forward import Forward
from meshloom.core.training.loss_scale import LossScale
from meshloom.core.training.train_module import Stepper


def model_options(design: Design, device: torch.device) -> Options:
    train = design.recipe.train
    return Options(
        device,
        DTYPES[train.precision],
        train.compile is True,
        design.recipe.model.dropout,
        recompute_tower=train.recompute in ("selective", "full"),
        fuse=train.fuse,
    )


def empty_model(design: Design, rank: int, device: torch.device) -> LocalModel:
    """All ranks call this together, with a resolved design."""
    meshes = Meshes(design.layout, rank, device.type)
    meshes.set_timeout(patience_of(design.recipe.sizes.timeout))
    return assemble(design.blueprint, design.stages, meshes, model_options(design, device))


def make_forward(design: Design, model: LocalModel, accelerator: api.Accelerator) -> Forward:
    budget = int(design.recipe.train.micro_batch_tokens)
    share = design.recipe.train.share_prefixes
    return Forward(
        model, design.recipe.objective, budget, accelerator, share, design.recipe.train.fuse
    )


def make_stepper(design: Design, model: LocalModel, accelerator: api.Accelerator) -> Stepper:
    train = design.recipe.train
    scale = LossScale(train.loss_scale) if train.precision == "16-mixed" else None
    forward = make_forward(design, model, accelerator)
    return Stepper(forward, design.recipe.optimizer, scale, _lr_factors(design))


def _lr_factors(design: Design) -> dict[str, float]:
    """Those of the transforms, times that of the image encoder."""
    factors, family = dict(design.blueprint.lr_factors), design.blueprint.family
    vision, peak = design.recipe.model.vision, float(design.recipe.optimizer.lr)
    if vision and vision.lr is not None and isinstance(family, api.VisionFamily):
        if not peak:
            raise api.UserError("model.vision.lr follows the schedule of optimizer.lr, which is 0.")
        for name in filter(family.tower.encodes, (weight.name for weight in design.weights)):
            factors[name] = factors.get(name, 1.0) * vision.lr / peak
    return factors


def start_of(design: Design) -> Start:
    """The source's weights, and random ones where it has none."""
    model, stored = design.recipe.model, None
    if model.source and model.pretrained:
        stored = design.stored or sources.open_model(model.source)
    seed = design.recipe.train.seed
    return starting_weights(design.blueprint, stored, strict=model.strict, seed=seed)


def choose_weights(design: Design, checkpoint: Checkpoint | None) -> tuple[api.Weights, str | None]:
    """Return every parameter's values, and the identity of a base that checkpoints may rely on."""
    saved = checkpoint.tensors(MODEL) if checkpoint else {}
    if checkpoint:
        _check_fit(design, saved, checkpoint)
        codecs = design.blueprint.codecs
        saved = {n: codecs[n].decoded(data) if n in codecs else data for n, data in saved.items()}
        if checkpoint.state.base_identity is None:
            return saved, None
    start, source = start_of(design), design.recipe.model.source
    if checkpoint and start.identity != checkpoint.state.base_identity:
        raise api.UserError(
            f"The checkpoint {checkpoint.location} holds only what was trained, and the weights of "
            f"{source} are not those that it was trained on. Restore the original model."
        )
    relies_on_base = start.complete and not all(weight.is_own for weight in design.weights)
    return {**start.weights, **saved}, start.identity if relies_on_base else None


def first_weights(
    design: Design, weights: api.Weights, data: api.Examples, job: Job
) -> api.Weights:
    """Let the transforms change the values that a new run starts from."""
    for starter in design.blueprint.starters:
        observer = Observer(design.blueprint, weights, data, job.device, job.tick)
        weights = {**weights, **starter(api.Outset(weights, design.recipe.train.seed, observer))}
    return weights


def _check_fit(design: Design, saved: api.Weights, checkpoint: Checkpoint) -> None:
    has_frozen = checkpoint.state.base_identity is None
    wanted = {w.name: w.held.shape for w in design.weights if w.is_own or has_frozen}
    found = {name: tensor.shape for name, tensor in saved.items()}
    if wrong := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
        shapes = (f"{n} (stored {found.get(n)}, model {wanted.get(n)})" for n in wrong)
        raise api.UserError(
            f"The checkpoint {checkpoint.location} is of another model: {api.listing(shapes, 4)}. "
            "Choose another output to start a new run."
        )
