model:
  family: llama
  config: {hidden_size: 4, intermediate_size: 6, num_hidden_layers: 1, num_attention_heads: 2, tie_word_embeddings: true}
data: {train: rows.jsonl, chat_template: template.jinja}
lr_schedule: {decay_steps: 4}
train: {steps: 1, batch_size: 2, precision: fp32, accelerator: cpu}
output: run
