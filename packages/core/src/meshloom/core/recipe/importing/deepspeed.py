"""DeepSpeed's keys and defaults. Its `auto` values are the trainer's, so they set nothing."""

import math
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from meshloom.core.recipe import parsing
from meshloom.core.recipe.importing import training
from meshloom.core.recipe.importing.draft import Key, Rule, Section, Table
from meshloom.core.recipe.importing.rules import (
    ITS_OPTIONS,
    LOGGING,
    SAVING,
    SPEED,
    flag,
    missing,
    one_of,
    section,
    sets,
    to,
    unneeded,
)

_MICRO, _ACCUMULATED = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_WITHIN = "deepspeed.", "dist_config."
"""How the keys start when they are part of a trainer's config."""


def defaults(file: Section) -> dict[str, Any]:
    """A file with an optimizer and no `auto` describes the whole run, and needs no trainer."""
    is_whole = file.get("optimizer") and "'auto'" not in repr(file.given)
    return {"precision": "fp32", "scheduler": "none"} if is_whole else {}


def _own(rule: Rule) -> Rule:
    """A setting that a trainer has too. transformers refuses files that disagree about one."""

    def checked(key: Key) -> None:
        if key.value == "auto":
            key.skip("`auto`: the trainer's value, or else the recipe's default")
            return
        before = dict(key.draft.settings)
        rule(key)
        for path, old in before.items() if key.path.startswith(_WITHIN) else ():
            if (new := key.draft.settings[path]) == old or old == "auto":
                continue
            stated = [one.key for one in key.draft.origins(path) if not one.is_default]
            # Without --nproc, the trainer's batch is only one device's.
            is_known = path != "train.batch_size" or key.draft.nproc
            if is_known and stated and not stated[0].startswith(_WITHIN):
                key.refuse(f"It makes {path} {new}, and {stated[0]} makes it {old}", path)

    return checked


def _batch(key: Key) -> None:
    file, trainer = key.section, key.root
    if file.get("train_batch_size") not in (None, "auto"):
        key.set("train.batch_size", file.get("train_batch_size", PositiveInt))
        return
    of_trainer = {
        _MICRO: trainer.get("per_device_train_batch_size") or trainer.get("micro_batch_size"),
        _ACCUMULATED: None if trainer is file else trainer.get(_ACCUMULATED),
    }
    sizes = [
        of_trainer[name] if file.get(name) in (None, "auto") else file.get(name, PositiveInt)
        for name in (_MICRO, _ACCUMULATED)
    ]
    if sizes[0] is None or (sizes[1] is None and trainer is file and file.get(_ACCUMULATED)):
        key.refuse("The rest of the batch size is `auto`", "train.batch_size")
    else:
        training.batch_size(key, math.prod(int(size or 1) for size in sizes))


def _enabled(precision: str) -> Rule:
    return _own(flag(sets({"train.precision": precision})))


def _offload(key: Key) -> None:
    choices = {"none": SPEED, "cpu": sets({"parallel.cpu_offload": True})}
    nvme = sets({"parallel.cpu_offload": True}, "Host memory takes the place of the disk")
    key.inner().translate({"device": one_of({**choices, "nvme": nvme}), "*": SPEED})


def _optimizer(key: Key) -> None:
    key.inner(defaults={"params": {}}).translate(
        {
            "type": one_of(
                {"Adam AdamW FusedAdam DeepSpeedCPUAdam": sets({"optimizer.type": "adamw"})},
                "optimizer.type",
            ),
            "params": lambda params: params.inner(defaults={"lr": 1e-3}).translate(_ADAM),
            "legacy_fusion": SPEED,
        }
    )


def _decay(key: Key) -> None:
    key.set("optimizer.weight_decay", key.read(float))
    if key.value and not key.path.startswith(_WITHIN):
        key.differ("Biases and norms are not decayed")


def _coupled(key: Key) -> None:
    decay = key.section.get("weight_decay")
    decay = key.draft.settings.get("optimizer.weight_decay") if decay == "auto" else decay
    if decay and not key.read(bool):
        key.refuse("meshloom's Adam decays the weights as AdamW does", "optimizer.weight_decay")
    else:
        key.skip("As meshloom does anyway")


def _scheduler(key: Key) -> None:
    if key.is_default:
        sets({"lr_schedule.type": "constant", "lr_schedule.warmup_steps": 0})(key)
        return
    own = key.inner(defaults={"params": {}})
    usual: dict[str, Any] = {"warmup_num_steps": 1000, "warmup_type": "log"}
    if own.get("type") == "WarmupCosineLR":
        usual["cos_min_ratio"] = 1e-4
    key.draft.settings["lr_schedule.min_lr_ratio"] = 0
    own.translate(
        {
            "type": one_of(
                {
                    "WarmupLR": sets({"lr_schedule.type": "constant"}),
                    "WarmupDecayLR": sets({"lr_schedule.type": "linear"}),
                    "WarmupCosineLR": sets({"lr_schedule.type": "cosine"}),
                },
                "lr_schedule.type",
            ),
            "params": lambda params: params.inner(defaults=usual).translate(_SCHEDULE),
        }
    )


def _peak(key: Key) -> None:
    """The schedule's peak replaces the optimizer's rate, wherever the two stand in the file."""
    key.draft.last.append(lambda: _own(to("optimizer.lr", float))(key))


_ADAM: Table = {
    "lr": _own(to("optimizer.lr", float)),
    "betas": _own(to("optimizer.betas", list[float])),
    "eps": _own(to("optimizer.eps", float)),
    "weight_decay": _own(_decay),
    "adam_w_mode": _coupled,
    "bias_correction": missing("Adam without bias correction", True),
    "amsgrad": missing("AMSGrad"),
    "torch_adam fp32_optimizer_states": SPEED,
}

_SCHEDULE: Table = {
    "warmup_max_lr": _peak,
    "warmup_min_lr warmup_min_ratio": missing("warm-up from above 0", 0, "auto"),
    "warmup_num_steps": _own(to("lr_schedule.warmup_steps", int)),
    "total_num_steps": _own(to("lr_schedule.decay_steps", int)),
    "cos_min_ratio": to("lr_schedule.min_lr_ratio", float),
    "warmup_type": one_of(
        {
            "linear": unneeded("As meshloom does anyway"),
            "log": sets({}, "DeepSpeed's warm-up is logarithmic, and meshloom's is linear"),
        }
    ),
    "last_batch_iteration": missing("schedule that starts late", -1),
}

KEYS: Table = {
    f"train_batch_size {_MICRO} {_ACCUMULATED}": _own(_batch),
    "gradient_clipping": _own(to("optimizer.max_grad_norm", float)),
    "precision": to("train.precision"),  # only among the defaults
    "optimizer": _optimizer,
    "scheduler": _scheduler,
    "bf16 bfloat16": section({"enabled": _enabled("bf16-mixed"), "*": SPEED}),
    "fp16": section(
        {
            "enabled": _enabled("16-mixed"),
            "initial_scale_power": lambda key: (
                key.set("train.loss_scale", 2.0 ** min(key.read(NonNegativeInt), 64))
                if key.section.get("enabled") is True
                else ITS_OPTIONS(key)
            ),
            "*": unneeded("The loss scale adjusts itself"),
        }
    ),
    "zero_optimization": section(
        {
            "stage": _own(to("parallel.zero_stage", int)),
            "offload_optimizer offload_param": _offload,
            "cpu_offload cpu_offload_param*": flag(sets({"parallel.cpu_offload": True})),
            "zero_quantized_*": missing("quantised communication"),
            "zenflow": missing("delayed updates"),
            "*gather_*_weights_on_model_save": SAVING,
            "*": SPEED,
        }
    ),
    "tensor_parallel": section({"autotp_size": flag(to("parallel.tp", int)), "*": SPEED}),
    "activation_checkpointing zero_allow_untested_optimizer zero_force_ds_cpu_optimizer compile "
    "communication_data_type data_types prescale_gradients gradient_predivide_factor aio "
    "sparse_gradients torch_autocast": SPEED,
    "steps_per_print wall_clock_breakdown dump_state memory_breakdown flops_profiler comms_logger "
    "tensorboard wandb csv_monitor comet comms_config monitor_config": LOGGING,
    "checkpoint": SAVING,
    "_comment*": unneeded("A comment"),
}


def _named(key: Key) -> None:
    """A trainer's key `deepspeed`. It comes last, since DeepSpeed's schedule replaces the other."""
    file, values = key.section.file, key.read(dict[str, Any] | str)
    if isinstance(values, str):
        file = key.draft.companions.get("deepspeed") or key.section.find(values)
        if not file.is_file():
            key.refuse(f"There is no file {values}. Name it after the config")
            return
        values = parsing.read_file(file, "the file")
    key.draft.last.append(lambda: key.inner(values or {}, file=file).translate(KEYS))


NAMED = flag(_named)
