model:
  source: null
  family: llama
  config:
    hidden_size: 4
    intermediate_size: 6
    num_hidden_layers: 1
    num_attention_heads: 2
    tie_word_embeddings: true
  dropout: false
  init: pretrained
  tokenizer: null
  strict: true
  vision: null
data:
  type: files
  max_length: 2048
  train: /tmp/format-1-corrected/rows.jsonl
  eval: null
  columns: {}
  chat_template: /tmp/format-1-corrected/template.jinja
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
  type: causal_lm
transforms: []
lora: null
optimizer:
  type: adamw
  lr: 0.0006
  max_grad_norm: 1.0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  state: fp32
lr_schedule:
  type: cosine
  warmup_steps: 0
  decay_steps: 4
  min_lr_ratio: 0.1
  decay_fraction: 0.2
train:
  epochs: 1
  steps: 1
  batch_size: 2
  micro_batch_tokens: 1024
  precision: fp32
  recompute: none
  compile: false
  fuse: true
  share_prefixes: true
  profile: false
  seed: 0
  accelerator: cpu
  cluster: null
  eval_every: null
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
  keep: 3
  keep_best: true
  url: null
  allow_changes: false
callbacks: {}
output: /tmp/format-1-corrected/run
