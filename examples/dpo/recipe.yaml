# Prefer short answers. The reference is the same model with its adapter off.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/dpo/pairs.jsonl
  eval: 0.1
objective: {type: dpo, beta: 0.1}
lora: {rank: 16, alpha: 32, target_modules: all-linear}
optimizer: {lr: 1e-4}
output: runs/dpo
