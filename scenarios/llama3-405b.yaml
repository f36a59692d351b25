# Meta reports 400 TFLOP/s per GPU for this layout and batch. Its software is its own: Megatron's
# interleaved schedule, sharded optimizer and RoCE fabric stand in for it here. With them, and 32-bit
# gradients, the first stage is a few GiB over.
name: Llama 3 405B on 16,384 H100s
model: llama3-405b
cluster:
  preset: dgx-h100
  nodes: 2048
  network: {kind: roce, bandwidth: 400 Gb/s, nics: 8}
software: {framework: megatron, year: 2024}
training: {micro_batch: 1, global_batch: 2048, seq_len: 8192, precision: bf16}
parallel: {tensor: 8, sequence: true, pipeline: 16, schedule: interleaved, virtual_stages: 8}
sync: {sharding: zero1}
