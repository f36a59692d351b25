# Written by `simdist import`. Edit it, or name it under `include` in a scenario of yours.
version: 1
model:
  name: llama3-8b                       # log-torchtitan.txt
cluster:
  gpu: a100-80gb-sxm                    # log-torchtitan.txt
  nodes: 2                              # log-torchtitan.txt
  gpus_per_node: 8                      # log-torchtitan.txt
  network:
    kind: ethernet                      # iperf3.txt
    nics: 1                             # iperf3.txt
    achieved: 9.36 Gb/s                 # iperf3.txt
software:
  framework: pytorch                    # log-torchtitan.txt
  year: 2025                            # log-torchtitan.txt
training:
  micro_batch: 2                        # log-torchtitan.txt
  accumulation: 2                       # log-torchtitan.txt
  seq_len: 4096                         # log-torchtitan.txt
  recompute: full                       # log-torchtitan.txt
parallel:
  tensor: 2                             # log-torchtitan.txt
  sequence: true                        # log-torchtitan.txt
sync:
  sharding: zero3                       # log-torchtitan.txt
  shard_group: 4                        # log-torchtitan.txt
baselines:
  - step_s: 4.0                         # log-torchtitan.txt
    set: {cluster.nodes: 2, cluster.gpus_per_node: 8, cluster.gpu: a100-80gb-sxm,
          software.year: 2025, software.framework: pytorch, training.micro_batch: 2,
          training.accumulation: 2, training.seq_len: 4096, parallel.tensor: 2, parallel.context: 1,
          parallel.pipeline: 1, software.compiled: false, training.recompute: full,
          training.offload: false, parallel.sequence: true, parallel.tensor_overlap: false,
          sync.sharding: zero3, sync.shard_group: 4, model.name: llama3-8b,
          training.global_batch: null}
