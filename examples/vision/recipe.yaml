# LoRA on SmolVLM's language model, for the images that make_data.py draws.
model:
  source: HuggingFaceTB/SmolVLM-256M-Instruct
  vision:
    # One tile of 256 pixels for each image, which is 16 tokens. Photographs want the default.
    processor: {do_image_splitting: false, size: {longest_edge: 256}, max_image_size: {longest_edge: 256}}
data:
  train: examples/vision/shapes/train.jsonl
  eval: examples/vision/shapes/test.jsonl
lora: {rank: 8, target_modules: all-linear}
optimizer: {lr: 0.0007}
lr_schedule: {warmup_steps: 6, decay_steps: 120}
train: {batch_size: 3, steps: 67}
output: runs/shapes
