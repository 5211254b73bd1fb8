"""Train with transformers' Trainer and real DeepSpeed, on CPU ranks that torchrun starts.

Arguments: a model's folder, rows of token ids, the output folder, and a DeepSpeed config.
Every step is saved.
"""

import json
import sys
from pathlib import Path

import accelerate
import torch
import transformers

# Without a GPU, accelerate gives DeepSpeed no backend, and counts one rank.
accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)

model, rows, output, config = sys.argv[1:]
arguments = transformers.TrainingArguments(
    output,
    deepspeed=config,
    per_device_train_batch_size=3,
    train_sampling_strategy="sequential",
    max_steps=4,
    learning_rate=1e-2,
    lr_scheduler_type="cosine",
    warmup_steps=1,
    weight_decay=0.1,
    adam_beta2=0.95,
    optim="adamw_torch",
    save_steps=1,
    dataloader_pin_memory=False,
)
ids = [json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()]
transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in ids],
).train()
