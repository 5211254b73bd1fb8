"""The checks of an objective."""

import math
from collections.abc import Callable
from functools import partial

from meshloom.conformance import runs
from meshloom.conformance.checks import Request, require
from meshloom.conformance.trials import Trial, Trials, standard_model

_STEP = 0.01
_ALONE = Trial()
_VARIANTS = {
    # Each is the same run, so long as the loss and its weight are sums over what a rank holds.
    "micro_batches": Trial(("train.micro_batch_tokens=4096",)),
    "dp": Trial(("parallel.dp_shard=2",), ranks=2),
    "tp": Trial(("parallel.tp=2",), ranks=2),
    "cp": Trial(("parallel.cp=2",), ranks=2),
}
_ONE_EXAMPLE = Trial(("train.batch_size=1",))
_ONE_IDLE_RANK = Trial(_ONE_EXAMPLE.overrides, ranks=2)


def checks(request: Request) -> dict[str, Callable[[], str]]:
    """The options may hold a `data` section, for an objective that needs rows of its own."""
    options = dict(request.options)
    data = {"data": options.pop("data")} if "data" in options else {}
    sections = {"model": standard_model(), "objective": {**options, "type": request.name}, **data}
    pairs = {name: (trial, _ALONE) for name, trial in _VARIANTS.items()}
    pairs["without_labels"] = _ONE_IDLE_RANK, _ONE_EXAMPLE
    planned = [trial for name, (trial, _) in pairs.items() if request.wants(name)]
    trials = Trials(request.accelerator, lambda: sections, lambda: planned)
    trials.recipe(_ALONE)  # a wrong option is the user's mistake, and not the plugin's
    return {
        "gradient": partial(_gradient, trials),
        **{name: partial(trials.compare, *pair) for name, pair in pairs.items()},
    }


def _gradient(trials: Trials) -> str:
    """A small step lowers the loss by the learning rate times the gradient's squared norm."""
    recipe = trials.recipe(_ALONE)
    examples = len(recipe.data.build(recipe.data_context(show_progress=False)).train)
    whole = f"train.batch_size={examples}", "train.steps=2"  # both steps see all of the data
    (norm, _) = runs.values_of(trials.run(Trial((*whole, "optimizer.lr=0"))), "grad_norm")
    require(norm > 0, "The loss has no gradient.")
    run = trials.run(Trial((*whole, f"optimizer.lr={_STEP / norm:.12f}")))
    before, after = runs.values_of(run)
    slope = (before - after) / _STEP
    report = f"the gradient's norm is {norm:.4g}, and the loss falls with a slope of {slope:.4g}"
    require(math.isclose(slope, norm, rel_tol=0.05), f"The gradient is not the loss's: {report}.")
    return report
