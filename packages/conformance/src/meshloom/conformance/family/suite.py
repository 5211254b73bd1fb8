"""All checks of a model family, in the order in which a fault is easiest to read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from meshloom.conformance.checks import CheckRequest, NotApplicable
from meshloom.conformance.family import trained, untrained
from meshloom.conformance.family.subject import Subject
from meshloom.conformance.trials import REGROUPED, Trial, Trials
from meshloom.core import api


@dataclass(frozen=True)
class _Layout:
    """Two ranks along `dimension`."""

    dimension: str
    lora: bool = False

    def pair(self, subject: Subject) -> tuple[Trial, Trial]:
        """The run on ranks, and the one in a single process that it must equal."""
        whole = (
            trained.WITH_IMAGES if isinstance(subject.family, api.VisionFamily) else trained.ALONE
        )
        alone = trained.LORA if self.lora else whole
        keys = (*alone.overrides, f"parallel.{self.dimension}=2")
        return Trial((*keys, REGROUPED) if self.dimension == "dp_shard" else keys, ranks=2), alone

    def require_declared(self, subject: Subject) -> None:
        anatomy = subject.family.anatomy
        if self.lora:
            subject.needs("transforms", "lora", "lora")
        for lacked, reason in anatomy.lacks.items():
            if lacked == self.dimension or (lacked == "packing" and self.dimension != "dp_shard"):
                raise NotApplicable(reason)
        if self.dimension == "tp" and not anatomy.splits:
            raise NotApplicable("it declares no splits")
        if self.dimension == "ep" and not subject.size.experts:
            raise NotApplicable("it has no experts")

    def check(self, subject: Subject, trials: Trials) -> str:
        self.require_declared(subject)
        return trials.compare(*self.pair(subject))


_LAYOUTS = {
    "dp": _Layout("dp_shard"),
    **{name: _Layout(name) for name in ("tp", "pp", "cp", "ep")},
    "lora_dp": _Layout("dp_shard", lora=True),
    "lora_tp": _Layout("tp", lora=True),
}


def checks(request: CheckRequest) -> dict[str, Callable[[], str]]:
    subject = Subject(request)
    if request.options:
        subject.spec  # noqa: B018 (a wrong option is the user's mistake, not the family's)
    trials = Trials(request.accelerator, subject.sections, partial(_planned, subject))
    recomputed = Trial(("train.recompute=full",))
    return {
        "declaration": partial(untrained.declaration, subject),
        "packing": partial(untrained.packing, subject),
        "cached_decoding": partial(untrained.cached_decoding, subject),
        "meta_init": partial(untrained.initial_values, subject),
        "first_step": partial(trained.first_step, subject, trials),
        "recompute": partial(trials.compare, recomputed, trained.ALONE),
        "shortcuts": partial(trained.shortcuts, subject, trials),
        "images": partial(trained.images, subject, trials),
        "resume": trials.resume,
        "export": partial(trained.export, subject, trials),
        "lora": partial(trained.lora, subject, trials),
        "memory": partial(trained.memory, subject, trials),
        **{name: partial(layout.check, subject, trials) for name, layout in _LAYOUTS.items()},
    }


def _planned(subject: Subject) -> Iterator[Trial]:
    for name, layout in _LAYOUTS.items():
        try:
            layout.require_declared(subject)
        except NotApplicable:
            continue
        if subject.request.wants(name):
            yield layout.pair(subject)[0]
