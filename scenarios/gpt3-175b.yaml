# GPT-3 on 1,024 A100s, laid out as Megatron would in 2021: 192 micro-batches through 16 stages.
name: GPT-3 175B on 1,024 A100s
model: gpt3-175b
cluster: {preset: dgx-a100, nodes: 128}
software: {framework: megatron, year: 2021}
training: {micro_batch: 1, global_batch: 1536, precision: fp16, recompute: full}
parallel: {tensor: 8, pipeline: 16}
