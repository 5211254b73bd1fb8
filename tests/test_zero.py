"""ZeRO checkpoints as a source, and as the state from which a run continues."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import support
import zero_checkpoints
from meshloom.checkpoint import zero_files
from meshloom.core import api, import_recipe, load_recipe
from meshloom.core.model.sources import open_model
from zero_checkpoints import save

TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    zero_checkpoints.start(folder := tmp_path_factory.mktemp("zero"))
    return folder


@pytest.fixture(scope="module")
def steps(start):
    return zero_checkpoints.trained(start)


def weights_of(source):
    return {key: one.whole() for key, one in open_model(str(source)).weights().tensors.items()}


def continued(start, source, *overrides, nproc=1):
    given = (
        f"model.source={source}",
        f"data.train={start}/rows.jsonl",
        f"output={source}-run{nproc}",
    )
    return support.train(load_recipe([*zero_checkpoints.RECIPE, *given, *overrides]), nproc)


def assert_same_update(run, step, before, after):
    """The change of each weight, which is far smaller than the weight."""
    found = support.stored(run, step)
    expected = {name: after[name].double() - before[name] for name in found}
    updates = {name: found[name].double() - before[name] for name in found}
    assert len(found) == len(after) - 1  # the head is tied
    return support.assert_close(updates, expected, 1e-5, "updates")


@pytest.mark.parametrize(
    ("stage", "ranks", "padding"), [(1, 1, 0), (2, 3, 5), (2, 11, 0), (3, 11, 0)]
)
def test_the_weights_are_the_optimizers_own(tmp_path, steps, monkeypatch, stage, ranks, padding):
    monkeypatch.setattr(zero_files, "_MAPPED_BYTES", 20_000)
    frozen = ("model.layers.1.mlp.up_proj.weight",)
    source = save(tmp_path, *steps[2], stage, ranks, padding=padding, frozen=frozen)
    support.assert_identical(weights_of(source), steps[2][0].state_dict())


@pytest.mark.parametrize("inner", ["", "global_step2"])
def test_convert_gives_a_folder_for_transformers(tmp_path, steps, capsys, inner):
    source = save(tmp_path / "zero", *steps[2], 3)
    for file in source.glob("*/*optim_states.pt"):
        file.rename(file.with_name(f"bf16_{file.name}"))
    assert (
        support.command(capsys, "checkpoint", "convert", source / inner, tmp_path / "out")[0] == 0
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    support.assert_identical(model.state_dict(), steps[2][0].state_dict())
    assert "deepspeed" not in sys.modules


def test_the_identity_follows_the_weights(tmp_path, steps):
    sources = [save(tmp_path / f"{n}-{s}", *steps[n], s) for n, s in ((2, 2), (2, 3), (3, 3))]
    same, resharded, later = (open_model(str(one)).weights().identity for one in sources)
    assert same == resharded != later


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_a_run_continues_with_the_update_that_was_next(tmp_path, start, steps, stage):
    run = continued(start, save(tmp_path / "zero", *steps[2], stage))
    assert [step for step, _ in support.metrics(run)] == [3, 4]  # step 4 starts an epoch
    assert_same_update(run, 3, steps[2][0].state_dict(), steps[3][0].state_dict())
    last = dict(steps[4][0].named_parameters())
    support.assert_close(support.stored(run, 4), last, 1e-5, "weights")


def test_once_it_has_a_checkpoint_it_resumes_from_that(tmp_path, start, steps):
    source = save(tmp_path / "zero", *steps[2], 2)
    run = continued(start, source, "train.steps=3", "lr_schedule.decay_steps=4")
    for file in source.glob("*/*.pt"):
        file.write_bytes(b"")
    continued(start, source, "lr_schedule.decay_steps=4")
    last = dict(steps[4][0].named_parameters())
    support.assert_close(support.stored(run, 4), last, 1e-5, "weights")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer={}", r"Add optimizer.lr=0.01 'optimizer.betas=\[0.9, 0.95\]' optimizer.weight"),
        ("train.batch_size=3", "Add train.batch_size=6,"),
        ("train.steps=40", "at a learning rate of 0.0075, and this recipe at 0.009984"),
        ("train.steps=2", "is at step 2, and this run ends at step 2"),
        ("optimizer={type: sgd}", "Only a run with adamw"),
        ("lora.rank=2", "trained other weights than this recipe"),
        ("model.source={start}/model", "needs a ZeRO checkpoint"),
    ],
)
def test_another_run_is_not_passed_off_as_the_same(tmp_path, start, steps, override, message):
    source = save(tmp_path / "zero", *steps[2], 2)
    with pytest.raises(api.UserError, match=message):
        continued(start, source, override.replace("{start}", str(start)))
    assert not list(tmp_path.glob("*/metrics.jsonl"))


def test_allowed_changes_and_what_cannot_be_matched(tmp_path, start, steps, caplog):
    def as_fused_adam_in_fp16(zero):
        zero["dynamic_loss_scale"], zero["loss_scaler"].cur_scale = True, 128.0
        for state in zero["base_optimizer_state"]["state"].values():
            del state["step"]
        for group in zero["base_optimizer_state"]["param_groups"]:
            group.update(weight_decay=0.1, step=1)

    source = save(tmp_path / "zero", *steps[2], 1, edit=as_fused_adam_in_fp16)
    changes = "optimizer.lr=0.5", "checkpoint.allow_changes=[optimizer.lr]", "data.shuffle=true"
    run = continued(start, source, *changes, "train.steps=3", "train.precision=16-mixed")
    assert support.values_of(run, "loss_scale") == [128.0]
    assert support.stored(run, 3, "optimizer-scalar/")["model.norm.weight/step"] == 2
    assert "also decayed biases" in caplog.text
    assert "order of examples is not known" in caplog.text


def test_groups_with_different_decays_are_not_taken_for_one(tmp_path, steps):
    def two_decays(zero):
        for at, group in enumerate(zero["base_optimizer_state"]["param_groups"]):
            group["weight_decay"] = at + 1

    opened = open_model(str(save(tmp_path, *steps[2], 2, edit=two_decays))).weights()
    assert opened.training().settings["optimizer.weight_decay"] == [1, 2]


def _lion(zero):
    for state in zero["base_optimizer_state"]["state"].values():
        del state["exp_avg_sq"]


def _with_options(**options):
    return lambda zero: zero["base_optimizer_state"]["param_groups"][0].update(options)


@pytest.mark.parametrize(
    "edit", [_lion, _with_options(bias_correction=False), _with_options(max_coeff=10.0)]
)
def test_another_optimizer_gives_only_weights(tmp_path, steps, edit):
    opened = open_model(str(save(tmp_path, *steps[2], 2, edit=edit))).weights()
    with pytest.raises(api.UserError, match="no state of plain Adam"):
        opened.training()


class _Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


_RANK = "global_step2/zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_DAMAGE = {
    "rank 2 is missing": lambda zero, _: (zero / _RANK.format(2)).unlink(),
    "rank 0 is missing": lambda zero, _: (zero / _RANK.format(0)).unlink(),
    "has no optim_states.pt": lambda zero, _: [(zero / _RANK.format(r)).unlink() for r in range(3)],
    "files of 4 ranks": lambda z, _: shutil.copy(z / _RANK.format(2), z / _RANK.format(3)),
    "optim_states.pt holds posix.mkdir": lambda zero, _: torch.save(
        {"optimizer_state_dict": _Planted(zero / "ran")}, zero / _RANK.format(1)
    ),
    "rank_1_mp_rank_00_optim_states.pt is damaged": lambda z, _: os.truncate(
        z / _RANK.format(1), 999
    ),
    "lacks": lambda zero, _: next(zero.glob("*/*rank_0_*model_states.pt")).unlink(),
    "at different steps": lambda zero, later: shutil.copy(
        later / _RANK.format(1).replace("step2", "step3"), zero / _RANK.format(1)
    ),
    "in bf16 and of another": lambda z, _: shutil.copy(
        z / _RANK.format(1), z / _RANK.format(1).replace("zero_pp", "bf16_zero_pp")
    ),
    "tensor, pipeline or expert": lambda z, _: (
        z / "global_step2/mp_rank_01_model_states.pt"
    ).touch(),
    "'optimizer_state_dict' is missing": lambda zero, _: torch.save({}, zero / _RANK.format(1)),
}


@pytest.mark.parametrize("message", _DAMAGE)
def test_damage_is_refused(tmp_path, steps, capsys, message):
    source = save(tmp_path / "zero", *steps[2], 3, ranks=3)
    _DAMAGE[message](source, save(tmp_path / "later", *steps[3], 3, ranks=3))
    status, _, error = support.command(capsys, "checkpoint", "convert", source, tmp_path / "out")
    assert status == 2
    assert message in error
    assert not (tmp_path / "out").exists()
    assert not (source / "ran").exists()


@pytest.mark.parametrize("change", [-40, 400])
@pytest.mark.parametrize("stage", [2, 3])
def test_partitions_of_another_model_are_refused(tmp_path, steps, stage, change):
    def resize(zero):
        groups = zero.get("fp32_flat_groups") or zero["single_partition_of_fp32_groups"]
        groups[0] = torch.zeros(len(groups[0]) + change)

    with pytest.raises(api.UserError, match="not a whole ZeRO checkpoint"):
        weights_of(save(tmp_path, *steps[2], stage, edit=resize))


def test_an_imported_config_continues_its_checkpoint(tmp_path, start, steps):
    source = save(tmp_path / "checkpoint-2", *steps[2], 3)
    (config := tmp_path / "sft.yaml").write_text(
        f"model_name_or_path: {start}/model\ndataset_name: {start}/rows.jsonl\n"
        f"output_dir: {tmp_path}\nresume_from_checkpoint: {source}\nmax_steps: 4\nbf16: false\n"
        "per_device_train_batch_size: 3\ntrain_sampling_strategy: sequential\nsave_steps: 1\n"
        "learning_rate: 1e-2\nlr_scheduler_type: cosine\nwarmup_ratio: 0.25\nweight_decay: 0.1\n"
        "adam_beta2: 0.95\n"
    )
    imported = import_recipe(config, ["model.tokenizer=bytes"], tmp_path / "recipe.yaml", nproc=2)
    run = support.train(load_recipe([imported.path, f"output={tmp_path}/run"]))
    assert_same_update(run, 3, steps[2][0].state_dict(), steps[3][0].state_dict())


@pytest.mark.exhaustive
@pytest.mark.distributed
@pytest.mark.parametrize("layout", ["parallel.tp=2", "parallel.pp=2"])
def test_it_continues_on_a_split_model(tmp_path, start, steps, layout):
    run = continued(start, save(tmp_path / "zero", *steps[2], 3, ranks=3), layout, nproc=2)
    assert_same_update(run, 3, steps[2][0].state_dict(), steps[3][0].state_dict())


def _deepspeed(start, output, stage):
    """Train on 2 ranks, with the DeepSpeed that `nox -s full` installs out of the others' sight."""
    if not (installed := os.environ.get("DEEPSPEED_FOLDER")):
        pytest.skip("DEEPSPEED_FOLDER names no folder with DeepSpeed, as it does in `nox -s full`")
    output.mkdir()
    (config := output / "ds_config.json").write_text(
        '{"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", '
        '"gradient_accumulation_steps": "auto", "gradient_clipping": "auto", '
        f'"zero_optimization": {{"stage": {stage}, "sub_group_size": 3000, '
        '"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}}'
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    script = TESTS / "deepspeed_trainer.py", start / "model", start / "rows.jsonl", output, config
    env = {"PYTHONPATH": installed, "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    words = [sys.executable, TESTS / "loopback_torchrun.py", *launch, *script]
    subprocess.run(words, env=os.environ | env, check=True)
    return env


def _assert_within(ours, theirs, where):
    """Each key that the tests write is in the real file, with the same values."""
    if isinstance(ours, dict):
        for key in ours.keys() - {"module", "params", "loss_scaler"}:
            _assert_within(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(ours, list):
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            _assert_within(*pair, f"{where}/{at}")
    elif torch.is_tensor(ours):
        support.assert_close({where: ours}, {where: theirs}, 1e-5, "tensors")
    else:
        assert ours == pytest.approx(theirs), where


@pytest.mark.exhaustive
@pytest.mark.distributed
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_real_deepspeed_continues_here(tmp_path, start, steps, stage):
    env = _deepspeed(start, real := tmp_path / "real", stage)
    theirs = {}
    for step in (2, 3):  # by DeepSpeed's own reader
        script = real / f"checkpoint-{step}/zero_to_fp32.py"
        words = [sys.executable, script, script.parent, tmp_path / str(step)]
        subprocess.run(words, env=os.environ | env, check=True)
        theirs[step] = torch.load(tmp_path / str(step) / "pytorch_model.bin")
    support.assert_identical(weights_of(real / "checkpoint-2"), theirs[2])
    for nproc in (1, 3):
        run = continued(start, real / "checkpoint-2", nproc=nproc)
        print(stage, nproc, assert_same_update(run, 3, theirs[2], theirs[3]))

    written = save(tmp_path / "written", *steps[2], stage) / "global_step2"
    files, saved = zero_files.MappedFiles(), real / "checkpoint-2/global_step2"
    assert sorted(os.listdir(written)) == sorted(os.listdir(saved))  # noqa: PTH208
    for file in written.iterdir():
        _assert_within(files.content(file), files.content(saved / file.name), file.name)
