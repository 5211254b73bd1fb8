"""All checks of a model family, in the order in which a fault is easiest to read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from meshloom.conformance.checks import NotApplicable, Request
from meshloom.conformance.family import trained, untrained
from meshloom.conformance.family.subject import Subject
from meshloom.conformance.trials import Trial, Trials


@dataclass(frozen=True)
class _Layout:
    """Two ranks along `dimension`, to be compared with the run `alone`."""

    dimension: str
    alone: Trial = trained.ALONE

    @property
    def trial(self) -> Trial:
        return Trial((*self.alone.overrides, f"parallel.{self.dimension}=2"), ranks=2)

    def require_declared(self, subject: Subject) -> None:
        anatomy = subject.family.anatomy
        if self.alone == trained.LORA:
            subject.needs("transforms", "lora", "lora")
        if anatomy.opaque and self.dimension != "dp_shard":
            raise NotApplicable("it declares data parallelism alone")
        if self.dimension == "tp" and not anatomy.splits:
            raise NotApplicable("it declares no splits")
        if self.dimension == "ep" and not subject.size.experts:
            raise NotApplicable("it has no experts")

    def check(self, subject: Subject, trials: Trials) -> str:
        self.require_declared(subject)
        return trials.compare(self.trial, self.alone)


_LAYOUTS = {
    "dp": _Layout("dp_shard"),
    **{name: _Layout(name) for name in ("tp", "pp", "cp", "ep")},
    "lora_dp": _Layout("dp_shard", trained.LORA),
    "lora_tp": _Layout("tp", trained.LORA),
}


def checks(request: Request) -> dict[str, Callable[[], str]]:
    subject = Subject(request)
    trials = Trials(request.accelerator, subject.sections, partial(_planned, subject))
    recomputed = Trial(("train.recompute=full",))
    return {
        "declaration": partial(untrained.declaration, subject),
        "packing": partial(untrained.packing, subject),
        "cached_decoding": partial(untrained.cached_decoding, subject),
        "meta_init": partial(untrained.initial_values, subject),
        "first_step": partial(trained.first_step, subject, trials),
        "recompute": partial(trials.compare, recomputed, trained.ALONE),
        "resume": partial(trained.resume, subject, trials),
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
            yield layout.trial
