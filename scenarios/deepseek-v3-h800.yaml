# DeepSeek-V3 on 2,048 H800s, with the degrees and the batch of its report (arXiv 2412.19437). Megatron-LM
# stands in for their code, which recomputed less and kept activations in 8 bits. It took 19.9 s a step,
# about two thirds of this (arXiv 2505.09343).
#   simdist predict deepseek-v3-h800 --compare
name: DeepSeek-V3 on 2,048 H800s
model: deepseek-ai/DeepSeek-V3
cluster: {preset: hgx-h800, nodes: 256}
software: {framework: megatron, expert_dispatch: deepep, fused_loss: true}
training: {global_batch: 15360, micro_batch: 1, seq_len: 4096, precision: fp8, recompute: full}
parallel: {pipeline: 16, schedule: dualpipe-v, expert: 64, expert_overlap: true}
sync: {sharding: zero1}

compare:
  change:
    as it is: {}
    no overlap: {parallel.expert_overlap: false}
    all-to-all: {software.expert_dispatch: alltoall}
