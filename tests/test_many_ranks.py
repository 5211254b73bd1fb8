"""What keeps a rank's own work from growing with the job: batch slices, and sums along a tree."""

import pytest

import on_ranks
import support
from meshloom.conformance import runs
from meshloom.core.distributed import launcher
from support import SGD

pytestmark = pytest.mark.distributed
exhaustive = pytest.mark.exhaustive


def _pairs(folder):
    rows = [{"prompt": "a" * n, "chosen": "b" * (n % 5 + 1), "rejected": "c"} for n in range(1, 16)]
    file = support.write_rows(folder / "pairs.jsonl", rows)
    return f"data.train={file}", f"data.eval={file}", "objective.type=dpo"


@pytest.mark.parametrize(
    ("family", "ranks", "per_slice", "keys"),
    [
        ("qwen3_moe", 3, 2, ()),
        pytest.param("qwen3_moe", 2, 1, ("pairs", "parallel.ep=2"), marks=exhaustive),
        pytest.param("llama", 2, 1, ("pairs", "objective.variant=orpo"), marks=exhaustive),
        pytest.param("llama", 4, 1, ("parallel.pp=2", "parallel.dp_shard=2"), marks=exhaustive),
        pytest.param("llama", 4, 1, ("parallel.tp=2", "parallel.dp_shard=2"), marks=exhaustive),
        pytest.param("llama", 3, 1, ("train.batch_size=2",), marks=exhaustive),
    ],
)
def test_ranks_that_read_slices_train_as_one_process(tmp_path, family, ranks, per_slice, keys):
    own = [*SGD, f"data.eval={tmp_path / 'eval.jsonl'}", *(_pairs(tmp_path) * ("pairs" in keys))]
    own += [key for key in keys if key.startswith(("train.", "objective."))]
    layout = [key for key in keys if key.startswith("parallel.")]
    alone, sliced = (
        support.tiny_recipe(tmp_path, *own, *more, f"output={tmp_path / name}", family=family)
        for name, more in {"alone": (), "sliced": layout}.items()
    )
    launcher.preload(support.PRELOAD)
    found = launcher.run_ranks(ranks, on_ranks.train_in_slices, sliced, per_slice)
    runs.assert_same_run(tmp_path / "sliced", support.train(alone))

    size = alone.train.batch_size
    is_whole = "objective.variant=orpo" in keys  # its cross-entropy is a mean over the step
    assert all((max(lengths) == size) == is_whole for lengths, _ in found)
    # Callbacks hear of all of a step's rows, and not only of the main rank's.
    first_rows = [int(origin.rpartition(":")[2]) for origin in found[0][1]]
    assert first_rows == list(range(1, size + 1))
