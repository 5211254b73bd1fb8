# LoRA on a CSV file: send each support ticket to a team.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/lora/tickets.csv
  columns: {prompt: text, response: team}
  eval: 0.1
lora: {rank: 16, alpha: 32, target_modules: all-linear}
optimizer: {lr: 1e-3}
output: runs/lora
