model: {source: run/export}
data: {train: pairs.jsonl, eval: 0.25}
objective: {type: dpo, beta: 1}
lora: {rank: 2, init_lora_weights: false}
optimizer: {lr: 0.01}
lr_schedule: {decay_steps: 14, warmup_steps: 1}
train: {steps: 12, batch_size: 1, seed: 2, eval_every: 6, precision: fp32, accelerator: cpu}
checkpoint: {keep: 1, keep_best: false}
callbacks:
  early_stopping: {patience: 9}
  exact_match: {}
  loss_spikes: {threshold: 0.001, min_rise: 0}
  samples: {max_new_tokens: 3}
output: dpo-run
