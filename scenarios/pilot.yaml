# Two timed runs sharpen the prediction for a larger cluster. The timings here are illustrative.
#   simdist predict pilot --gpus 1,4,8,16,32,64
name: BERT-base on cloud T4s, after a pilot
model: bert-base
cluster: {preset: aws-g4dn.12xlarge, nodes: 16}
training: {micro_batch: 12, seq_len: 384, precision: fp32}
baselines:
  - step_s: 0.95
    set: {cluster.nodes: 1, cluster.gpus_per_node: 1}
  - step_s: 1.90
    set: {cluster.nodes: 2}
