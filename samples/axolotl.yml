# An axolotl configuration, as a user would have it: LoRA on Qwen3 8B.
base_model: Qwen/Qwen3-8B
datasets:
  - {path: chats.jsonl, type: chat_template}
output_dir: out

adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true
lora_mlp_kernel: false

sequence_len: 4096
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 8
num_epochs: 2
learning_rate: 2.0e-4
bf16: auto
flash_attention: true
gradient_checkpointing: true
