# Meta reports 400 TFLOP/s per GPU for this layout and batch, under FSDP that keeps the weights gathered.
# Its pipeline schedule is its own: the interleaved one stands in for it. Fused kernels are assumed.
name: Llama 3 405B on 16,384 H100s
model: llama3-405b
cluster:
  preset: dgx-h100
  nodes: 2048
  network: {kind: roce, bandwidth: 400 Gb/s, nics: 8}
software: {framework: pytorch, year: 2024, fused_kernels: true}
training: {micro_batch: 1, global_batch: 2048, seq_len: 8192, precision: bf16}
parallel: {tensor: 8, sequence: true, pipeline: 16, schedule: interleaved, virtual_stages: 8}
sync: {sharding: zero2}
