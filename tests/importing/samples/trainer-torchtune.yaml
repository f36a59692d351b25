# tune run --nproc_per_node 2 lora_finetune_distributed --config tickets.yaml
model:
  _component_: torchtune.models.qwen2_5.lora_qwen2_5_1_5b_instruct
  lora_attn_modules: ['q_proj', 'output_proj']
  apply_lora_to_mlp: True
  lora_rank: ${model.lora_alpha}
  lora_alpha: 16
tokenizer:
  _component_: torchtune.models.qwen2_5.qwen2_5_tokenizer
  max_seq_len: 1024
dataset:
  _component_: torchtune.datasets.chat_dataset
  packed: True
optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-4
loss:
  _component_: torchtune.modules.loss.CEWithChunkedOutputLoss
batch_size: 2
gradient_accumulation_steps: 4
epochs: 1
dtype: bf16
enable_activation_checkpointing: False
