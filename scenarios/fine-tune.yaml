# QLoRA on Llama 3 8B, with transformers and PEFT, on one 24 GB card. Will it fit, and where is the peak?
# An illustration, not a measured run. For your own model, give `model: {hf_config: config.json}`.
#   simdist predict fine-tune --plot-memory memory.html
#   simdist explain fine-tune --set training.seq_len=8192
name: QLoRA on Llama 3 8B
model: llama3-8b
cluster: {gpu: rtx4090, gpus_per_node: 1}
software: {model_code: transformers}
training:
  seq_len: 2048
  micro_batch: 2
  accumulation: 8
  lora_rank: 16
  base_weights: nf4
  recompute: full
