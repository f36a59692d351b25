# DeepSeek-V3 on four GB200 racks. It uses 64 of each rack's 72 GPUs, so the experts' traffic stays on NVLink.
#   simdist predict deepseek-v3-gb200 --compare
name: DeepSeek-V3 on four GB200 racks
model: deepseek-ai/DeepSeek-V3
cluster: {preset: gb200-nvl72, nodes: 64}
software: {framework: megatron, expert_dispatch: deepep, cuda_graphs: true}
training: {global_batch: 2048, micro_batch: 1, seq_len: 4096, precision: mxfp8}
parallel: {pipeline: 4, virtual_stages: 4, expert: 64}
sync: {sharding: zero1, compression: fp16}

compare:
  change:
    as it is: {}
    real routing: {training.expert_imbalance: 1.3}
    NVLink only inside a host: {cluster.interconnect.domain: 4}
