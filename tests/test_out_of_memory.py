"""A device that runs out of memory costs a repeated pass, or gives one message."""

import json

import pytest
import torch

import support
from meshloom.core import api
from meshloom.core.model.local import LocalModel
from meshloom.core.model.stage import Stage
from support import SGD

AUTO = "train.micro_batch_tokens=auto"


def _limit_memory(monkeypatch, tokens, spare=0):
    """Fail above so many tokens, and also after `spare` passes, with gradients in place."""
    forward, passes = Stage.forward, []

    def limited(stage, *received, batch, **arguments):
        passes.append(batch.input_ids.shape[1])
        if passes[-1] > tokens or (spare and len(passes) == spare + 1):
            raise torch.OutOfMemoryError
        return forward(stage, *received, batch=batch, **arguments)

    monkeypatch.setattr(Stage, "forward", limited)


def test_the_step_is_repeated_smaller_with_the_same_result(tmp_path, monkeypatch, caplog):
    roomy = support.train(support.tiny_recipe(tmp_path / "roomy", *SGD, AUTO))
    _limit_memory(monkeypatch, 80, spare=2)
    run = support.train(support.tiny_recipe(tmp_path, *SGD, AUTO))
    support.assert_same_run(run, roomy)
    state = json.loads((run / "checkpoints/step-3/checkpoint.json").read_text())["state"]
    tokens = state["recipe"]["train"]["micro_batch_tokens"]
    assert caplog.text.count("Out of device memory") == 2
    assert f"micro-batches now have {tokens} tokens" in caplog.text


@pytest.mark.parametrize(("setting", "room"), [(AUTO, 5), ("train.micro_batch_tokens=400", 80)])
def test_what_cannot_shrink_gets_one_message(tmp_path, monkeypatch, setting, room):
    _limit_memory(monkeypatch, room)
    with pytest.raises(api.RunError, match=r"out of memory.*lower train\.micro_batch_tokens"):
        support.train(support.tiny_recipe(tmp_path, setting))


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated: 9 GiB)")],
)
def test_a_model_that_does_not_load_gets_the_message_too(tmp_path, monkeypatch, error):
    def load(*_):
        raise error

    monkeypatch.setattr(LocalModel, "load", load)
    with pytest.raises(api.RunError, match="shard over more devices"):
        support.train(support.tiny_recipe(tmp_path))
