# Llama 3 70B with every weight sharded over all GPUs.
#   simdist predict llama3-70b-fsdp --gpus 32,64,128,256,512
name: Llama 3 70B, FSDP on 256 H100s
model: llama3-70b
cluster: {preset: dgx-h100, nodes: 32}
software: {framework: pytorch, compiled: true}
training: {micro_batch: 1, seq_len: 8192, precision: bf16, recompute: full}
sync: {sharding: zero3}
