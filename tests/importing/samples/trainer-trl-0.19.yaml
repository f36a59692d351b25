model_name_or_path: meta-llama/Llama-3.2-1B
torch_dtype: bfloat16
use_peft: true
load_in_4bit: true
use_bnb_nested_quant: true
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]
max_seq_length: 512
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
