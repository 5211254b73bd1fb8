# Train every weight. With several ranks, weights and optimizer state are sharded over them.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/quickstart/orders.jsonl
  eval: 0.05
optimizer: {lr: 1e-4, weight_decay: 0.01}
checkpoint: {keep: 1}
output: runs/full
