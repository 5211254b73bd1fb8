"""Mixed precision, and values that are not finite."""

import pytest

import support
from meshloom.core import api
from support import LORA, SGD

SECOND_STEP = "objective={type: sabotaged, lines: [9]}"


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16-mixed", 0.1), ("16-mixed", 0.01)], ids=["bf16", "fp16"]
)
@pytest.mark.parametrize(
    ("family", "model", "layout", "nproc"),
    [
        ("llama", (), (), 1),
        ("gpt2", LORA, (), 1),
        pytest.param("qwen3", LORA, ("parallel.tp=2",), 4, marks=pytest.mark.exhaustive),
        pytest.param("llama", (), ("parallel.pp=2",), 2, marks=pytest.mark.distributed),
        pytest.param("llama", (), ("parallel.pp=2",), 4, marks=pytest.mark.exhaustive),
    ],
)
def test_mixed_precision_is_close_to_fp32(
    tmp_path, precision, tolerance, family, model, layout, nproc
):
    exact = support.train(support.tiny_recipe(tmp_path / "a", *SGD, *model, family=family))
    settings = (*SGD, *model, *layout, f"train.precision={precision}", "train.loss_scale=1024")
    mixed = support.train(support.tiny_recipe(tmp_path / "b", *settings, family=family), nproc)
    assert support.values_of(mixed) != support.values_of(exact)
    assert support.values_of(mixed) == pytest.approx(support.values_of(exact), rel=tolerance / 10)
    support.assert_close(support.first_gradients(mixed), support.first_gradients(exact), tolerance)


@pytest.mark.distributed
def test_an_overflow_on_one_rank_is_skipped_by_all(tmp_path):
    settings = (
        "train.precision=16-mixed",
        "train.loss_scale=1024",
        "objective.action=infinite gradient",
    )
    run = support.train(support.tiny_recipe(tmp_path, *SGD, SECOND_STEP, *settings), nproc=2)
    assert support.metrics(run, "skipped") == [(2, "overflow")]
    assert support.values_of(run, "loss_scale") == [1024, 512, 512]
    support.assert_identical(support.stored(run, 2, ""), support.stored(run, 1, ""))
    before, after = support.stored(run, 2), support.stored(run, 3)
    assert not any(before[name].equal(after[name]) for name in before)


@pytest.mark.parametrize("action", ["nan", "infinite gradient"])
def test_a_non_finite_step_stops_the_run_or_is_skipped(tmp_path, action):
    settings = (*SGD, SECOND_STEP, f"objective.action={action}")
    with pytest.raises(api.RunError, match=r"Step 2 has a non-finite .*train\.jsonl:9"):
        support.train(support.tiny_recipe(tmp_path, *settings))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-1"]

    run = support.train(support.tiny_recipe(tmp_path, *settings, "train.skip_non_finite=1"))
    assert support.metrics(run, "skipped") == [(2, "non-finite")]
    assert "NaN" not in (run / "metrics.jsonl").read_text()
    support.assert_identical(support.stored(run, 2, ""), support.stored(run, 1, ""))


def test_a_checkpoint_that_could_not_be_opened_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("meshloom.core.checkpoint.manifest.MAX_BYTES", 1000)
    with pytest.raises(api.RunError, match="manifest would be above the 1 GiB limit"):
        support.train(support.tiny_recipe(tmp_path, "train.steps=1"))
    assert not list((tmp_path / "run/checkpoints").iterdir())


def test_weights_that_an_update_overflowed_are_not_saved(tmp_path):
    recipe = support.tiny_recipe(tmp_path, "optimizer.lr=1e39", "train.steps=1")
    with pytest.raises(api.RunError, match="no longer finite"):
        support.train(recipe)
    assert not list((tmp_path / "run/checkpoints").iterdir())
    assert not (tmp_path / "run/export").exists()
