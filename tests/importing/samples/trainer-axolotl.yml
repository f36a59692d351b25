base_model: Qwen/Qwen3-1.7B
datasets:
  - path: tickets.jsonl
    type: chat_template
output_dir: out
adapter: lora
lora_r: 32
lora_alpha: 64
lora_target_modules: [q_proj, v_proj]
lora_mlp_kernel: false
lora_model_dir:
sequence_len: 1024
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 2
learning_rate: 1e-4
optimizer: adamw_bnb_8bit
bf16: auto
gradient_checkpointing: true
flash_attention: true
