model:
  source: /tmp/format-1-origin/run/export
  family: llama
  config: {}
  dropout: false
  init: pretrained
  tokenizer: null
  strict: true
  vision: null
data:
  type: files
  max_length: 2048
  train: /tmp/format-1-origin/pairs.jsonl
  eval: 0.25
  columns: {}
  chat_template: null
  shuffle: true
  train_on: all
  overlong: truncate
  malformed: error
  escape_delimiters: true
  template_options: {}
  template_date: null
  pack: true
  attend_across_documents: false
  split_seed: 0
  format: null
  encoding: null
  sheet: null
  workers: null
objective:
  type: dpo
  variant: sigmoid
  beta: 1.0
  margin: null
transforms: []
lora:
  type: lora
  enable: true
  rank: 2
  alpha: 16.0
  dropout: 0.0
  target_modules: null
  target_parameters: null
  exclude_modules: null
  lora_target_modules_support: null
  modules_to_save: null
  trainable_token_indices: null
  quantize: null
  rank_pattern: {}
  alpha_pattern: {}
  use_rslora: null
  use_dora: null
  loraplus_lr_ratio: null
  init_lora_weights: false
  calibration_tokens: null
  eva_rho: null
  corda_method: null
  loftq_iter: null
  pretrained_lora_path: null
optimizer:
  type: adamw
  lr: 0.01
  max_grad_norm: 1.0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  state: fp32
lr_schedule:
  type: cosine
  warmup_steps: 1
  decay_steps: 14
  min_lr_ratio: 0.1
  decay_fraction: 0.2
train:
  epochs: 1
  steps: 12
  batch_size: 1
  micro_batch_tokens: 1024
  precision: fp32
  recompute: none
  compile: false
  fuse: true
  share_prefixes: true
  profile: false
  seed: 2
  accelerator: cpu
  cluster: null
  eval_every: 6
  skip_non_finite: 0
  loss_scale: 65536.0
  fast_dev_run: false
parallel:
  dp_replicate: 1
  dp_shard: -1
  tp: 1
  pp: 1
  cp: 1
  ep: 1
  schedule: 1f1b
  interleave: null
  stages: null
  plan: null
  zero_stage: 3
  cpu_offload: false
  timeout: 1800.0
  vision:
    dp_shard: null
    share_samples_across_dp: false
checkpoint:
  every: 100
  every_minutes: null
  keep: 1
  keep_best: false
  url: null
  allow_changes: false
callbacks:
  early_stopping:
    metric: eval_loss
    mode: auto
    patience: 9
    min_delta: 0.0
  exact_match:
    limit: 1000
  loss_spikes:
    window: 50
    threshold: 0.001
    min_rise: 0.0
  samples:
    prompts: []
    count: 4
    max_new_tokens: 3
output: /tmp/format-1-origin/dpo-run
