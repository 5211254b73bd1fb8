# Pretrain on two shard folders in a bucket, and keep the checkpoints there too.
# Replace YOUR_BUCKET. Credentials and the endpoint come from the AWS_* variables.
model:
  family: llama
  tokenizer: bytes
  config: {hidden_size: 96, intermediate_size: 256, num_hidden_layers: 2, num_attention_heads: 4}
data:
  train:
    - {path: s3://YOUR_BUCKET/reports, weight: 0.8, weight_from_step: {150: 0.2}}
    - {path: s3://YOUR_BUCKET/sums, weight: 0.2}
  eval: 0.05
  max_length: 256
optimizer: {lr: 5e-3}
lr_schedule: {type: wsd}
train: {steps: 200, batch_size: 4}
checkpoint: {url: s3://YOUR_BUCKET/checkpoints}
output: runs/mixture
