# Pretrain in a pipeline of two ranks. The planner chooses the schedule, the stages and the
# micro-batch, since the recipe pins only `pp`.
model:
  family: llama
  tokenizer: bytes
  config: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 6, num_attention_heads: 4}
data:
  train: examples/pretrain/reports.jsonl
  eval: 0.05
  max_length: 128
optimizer: {lr: 3e-3}
train: {steps: 60, batch_size: 8}
parallel: {pp: 2}
output: runs/pipeline
