# Mixtral with one expert on each GPU of a node, so that the all-to-alls stay on NVLink.
name: Mixtral 8x7B on 64 H100s
model: mixtral-8x7b
cluster: {preset: dgx-h100, nodes: 8}
software: megatron
training: {micro_batch: 1, global_batch: 256, seq_len: 4096, precision: bf16}
parallel: {expert: 8, pipeline: 4, schedule: interleaved, virtual_stages: 8}
sync: {sharding: zero1}
