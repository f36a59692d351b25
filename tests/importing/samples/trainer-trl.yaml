model_name_or_path: meta-llama/Llama-3.2-1B
dataset_name: example/tickets
output_dir: out
dtype: bfloat16
max_length: 768
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
