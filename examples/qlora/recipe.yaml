# LoRA on a base whose frozen matrices are held in 4 bits. It needs meshloom[qlora].
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/quickstart/orders.jsonl
  eval: 0.05
lora: {rank: 16, alpha: 32, target_modules: all-linear, quantize: nf4}
optimizer: {lr: 1e-3}
output: runs/qlora
