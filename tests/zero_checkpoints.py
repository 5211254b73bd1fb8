"""Train a tiny model in plain torch, and save it in the layout of DeepSpeed's ZeRO.

test_zero.py compares these files with those of real DeepSpeed.
"""

import copy
import json
import math
import sys
import types
from unittest import mock

import torch
import transformers
from torch.nn.functional import pad

import support

BATCH, STEPS, SUBGROUP_SIZE = 6, 4, 3000
RECIPE = (
    "model={init: continue, tokenizer: bytes}",
    "data.shuffle=false",
    "optimizer={lr: 0.01, betas: [0.9, 0.95], weight_decay: 0.1}",
    "lr_schedule={type: cosine, warmup_steps: 1, min_lr_ratio: 0}",
    f"train={{steps: {STEPS}, batch_size: {BATCH}, precision: fp32, accelerator: cpu}}",
    "checkpoint={every: 1, keep: null}",
)
"""The run that `trained` and deepspeed_trainer.py make."""


def start(folder):
    """Write the model that runs start from, and their rows. Odd sizes need padding."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 20, "intermediate_size": 37, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=support.VOCABULARY,
        num_attention_heads=2,
        tie_word_embeddings=True,
        mlp_bias=True,
        initializer_range=0.1,
        **sizes,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    rows = torch.randint(0, 256, (3 * BATCH, 12)).tolist()
    support.write_rows(folder / "rows.jsonl", ({"input_ids": row} for row in rows))


def trained(folder):
    """The model and its optimizer after each step, by the step's number."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    lines = (folder / "rows.jsonl").read_text().splitlines()
    batches = torch.tensor([json.loads(line)["input_ids"] for line in lines]).split(BATCH)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 1, STEPS)
    found = {}
    for step in range(1, STEPS + 1):
        batch = batches[(step - 1) % len(batches)]
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        found[step] = copy.deepcopy((model, optimizer.state_dict()))
    return found


def _class(name):
    module, _, own = name.rpartition(".")
    return type(own, (), {"__module__": module})


def save_file(content, file, *classes):
    """Pickle needs to find each class under its name."""
    modules = {}
    for one in classes:
        parts = one.__module__.split(".")
        for name in (".".join(parts[: end + 1]) for end in range(len(parts))):
            modules.setdefault(name, types.ModuleType(name))
        setattr(modules[one.__module__], one.__name__, one)
    with mock.patch.dict(sys.modules, modules):
        torch.save(content, file)


def _subgroups(names, weights, ranks):
    part = []
    for name in names:
        part.append(name)
        size = sum(math.ceil(weights[one].numel() / ranks) for one in part)
        if size >= SUBGROUP_SIZE or name == names[-1]:
            yield part
            part = []


def _share(tensor, rank, ranks):
    return pad(tensor.flatten(), (0, -tensor.numel() % ranks)).chunk(ranks)[rank].clone()


def save(folder, model, optimizer, stage, ranks=2, *, padding=0, frozen=(), edit=lambda zero: None):
    """Save as transformers' Trainer does. `edit` may change each rank's optimizer state."""
    step = int(optimizer["state"][0]["step"])
    (inner := folder / f"global_step{step}").mkdir(parents=True)
    (folder / "latest").write_text(inner.name)
    model.config.save_pretrained(folder)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    order = [name for dim in (2, 1) for name in weights if weights[name].dim() == dim]
    states = dict(zip(order, (optimizer["state"][at] for at in range(len(order))), strict=True))
    groups = [[n for n in order if weights[n].dim() == dim and n not in frozen] for dim in (2, 1)]
    if stage == 3:  # which cuts a large group into several
        groups = [part for names in groups for part in _subgroups(names, weights, ranks)]

    def partition(tensors, rank, lean=False):
        if stage == 3:
            return torch.cat([_share(tensor, rank, ranks) for tensor in tensors])
        flat = torch.cat([pad(tensor.flatten(), (0, padding)) for tensor in tensors])
        size = 2 * math.ceil(len(flat) / (2 * ranks))
        flat = flat if lean else pad(flat, (0, size * ranks - len(flat)))
        return flat[rank * size : (rank + 1) * size].clone()

    scaler = _class("deepspeed.runtime.fp16.loss_scaler.LossScaler")
    for rank in range(ranks):
        state = {
            at: {"step": torch.tensor(float(step))}
            | {m: partition([states[n][m] for n in names], rank) for m in ("exp_avg", "exp_avg_sq")}
            for at, names in enumerate(groups)
        }
        base = {"state": state, "param_groups": copy.deepcopy(optimizer["param_groups"])}
        flat = [partition([weights[n] for n in names], rank, lean=True) for names in groups]
        zero = {"loss_scaler": scaler(), "dynamic_loss_scale": False}
        if stage == 3:
            zero |= {"partition_count": ranks, "fp32_flat_groups": flat}
            zero |= {"optimizer_state_dict": base}
        else:
            zero |= {"partition_count": [ranks] * 2, "single_partition_of_fp32_groups": flat}
            zero |= {"base_optimizer_state": base, "clip_grad": 1.0}
            zero |= {"param_alignment_paddings": [[padding] * len(names) for names in groups]}
        edit(zero)
        name = f"zero_pp_rank_{rank}_mp_rank_00"
        save_file({"optimizer_state_dict": zero}, inner / f"{name}_optim_states.pt", scaler)
        described = {
            "module": {
                key: torch.empty(0) if stage == 3 else value if key in frozen else value.bfloat16()
                for key, value in model.state_dict().items()
            },
            "buffer_names": [],
            "param_shapes": [{n: weights[n].shape for n in names} for names in groups],
            "frozen_param_shapes": {n: weights[n].shape for n in frozen},
            "frozen_param_fragments": {n: _share(weights[n], rank, ranks) for n in frozen},
            "shared_params": {} if rank and stage == 3 else {"lm_head.weight": order[0]},
            "global_steps": step,
            "global_samples": step * BATCH,
            "ds_config": {"gradient_clipping": 1.0},
        }
        torch.save(described, inner / f"{name if stage == 3 else 'mp_rank_00'}_model_states.pt")
    return folder
