"""The checks of a family that need no training."""

import json
import math

import torch
from torch import Tensor, nn

from meshloom.conformance.checks import NotApplicable, require
from meshloom.conformance.compare import assert_close, assert_identical, within
from meshloom.conformance.family.subject import Subject, ids_of
from meshloom.core import api

TOLERANCE = 1e-5


def declaration(subject: Subject) -> str:
    """The names and sizes that the family gives are those of its model."""
    anatomy, model, size = subject.family.anatomy, subject.spec.module, subject.size
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    parts = [anatomy.embedding, anatomy.blocks, anatomy.head]
    if "packing" not in anatomy.lacks:
        parts += [anatomy.norm, *anatomy.positions]
        blocks = range(len(modules))  # there are no more blocks than that
        for name in filter(None, (anatomy.attention, anatomy.mlp, *anatomy.regions)):
            places = [f"{anatomy.blocks}.{index}.{name}" for index in blocks]
            parts += places[:1] if modules.isdisjoint(places) else []
    absent = [part for part in parts if part not in modules]
    require(not absent, f"The anatomy names {api.listing(absent)}, which the model lacks.")
    rows = next(model.get_submodule(anatomy.embedding).parameters()).shape[0]
    require(rows == size.vocabulary, f"dimensions() has {size.vocabulary} tokens, not {rows}.")
    config = subject.spec.config
    stored = json.loads(json.dumps(config))
    again = subject.family.configure(stored, {}, None)
    changed = sorted(key for key in {*config, *again} if config.get(key) != again.get(key))
    require(not changed, f"configure() changes {api.listing(changed)} in a config that it made.")
    return f"{sum(p.numel() for p in model.parameters()):,} parameters"


def initial_values(subject: Subject) -> str:
    """What the family makes of a meta model is what the model's own constructor makes."""
    plain, meta, family = subject.built(), subject.spec.module, subject.family
    weights = subject.weights_of(plain)
    require(_ties(meta) == _ties(plain), "The model has other parameters on the meta device.")
    buffers = {name: buffer for name, buffer in plain.named_buffers() if name not in weights}
    if buffers:
        assert_identical(family.buffers(meta), buffers, "buffers")
    own = family.own_start(subject.spec.config, 0)
    for name, values in weights.items():
        if name in own:
            declared = _moments(own[name].whole())
        else:
            declared = _moments_of(family.init(subject.spec.config, name, tuple(values.shape)))
        found = _moments(values)
        # Six standard errors of two draws, and a little for a row apart, such as the padding's.
        slack = declared[1] * (6 * math.sqrt(2 / values.numel()) + 0.02) + 1e-6 * abs(declared[0])
        require(
            all(abs(a - b) <= slack for a, b in zip(found, declared, strict=True)),
            f"The family starts {name} at {declared[0]:.3g} ± {declared[1]:.3g}, and the model's "
            f"own constructor at {found[0]:.3g} ± {found[1]:.3g}.",
        )
    return f"{len(weights)} weights, {len(buffers)} buffer(s)"


def _ties(model: nn.Module) -> list[tuple[list[str], torch.Size]]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [(tied, parameter.shape) for parameter, tied in names.items()]


def _moments(values: Tensor) -> tuple[float, float]:
    """The mean and the deviation."""
    return float(values.double().mean()), float(values.double().std(correction=0))


def _moments_of(init: api.Init) -> tuple[float, float]:
    if init.distribution == "constant":
        return init.value, 0
    return 0, init.value / (1 if init.distribution == "normal" else math.sqrt(3))


def packing(subject: Subject) -> str:
    """Examples in one micro-batch give what each gives alone, and no token sees a later one."""
    if reason := subject.family.anatomy.lacks.get("packing"):
        raise NotApplicable(reason)
    model, examples = subject.plain(), subject.examples()
    whole = subject.longest_example
    # Other tokens, and not fewer: some rotary embeddings depend on the length.
    half, ids = len(whole.input_ids) // 2, whole.input_ids.copy()
    ids[half:] = (ids[half:] + 1) % subject.vocabulary
    with torch.no_grad():
        packed = subject.logits(model, examples)
        alone = [subject.logits(model, [example]) for example in examples]
        one, other = (subject.logits(model, [api.Example(i, i)]) for i in (whole.input_ids, ids))
    found = {"of packed examples": packed, "before tokens that changed": other[:, :half]}
    expected = dict(zip(found, (torch.cat(alone, dim=1), one[:, :half]), strict=True))
    return f"logits {within(assert_close(found, expected, TOLERANCE, 'logits'))}"


def cached_decoding(subject: Subject) -> str:
    """A prompt, then one token at a time, gives the logits of the whole sequence."""
    model, example = subject.plain(), subject.longest_example
    if not (advance := subject.family.decoder(model)):
        raise NotApplicable("it has no decoder()")
    ids, head = ids_of(example), subject.family.head(model)
    with torch.no_grad():
        pieces = [ids[:, :-4], *ids[:, -4:].split(1, dim=1)]
        found = torch.cat([head(advance(piece)[:, -1:]) for piece in pieces], dim=1)
        expected = subject.logits(model, [example])[:, -5:]
    error = assert_close({"with a cache": found}, {"with a cache": expected}, TOLERANCE, "logits")
    return f"logits {within(error)}"
