# 16 GPUs run a tiny model at half the rate of 8, while the 8-GPU job is still on GPUs 0 to 7.
# An illustration, not a validation: the net and the batch are assumed, and so is that the 8-GPU rate was
# read before the second job started.
#   simdist explain tiny-on-16-k80s
name: A tiny net in MXNet on 16 K80s
model: {mlp: [784, 128, 64, 10]}
cluster: {preset: aws-p2.16xlarge, shared_gpus: [0, 1, 2, 3, 4, 5, 6, 7]}
software: {framework: mxnet, year: 2017}
training: {micro_batch: 64, optimizer: sgd}
sync: {transport: copy}  # one process sums the gradients by plain copies
baselines:
  - {samples_per_s: 195000, set: {cluster.gpus_per_node: 8, cluster.shared_gpus: null}}
  - {samples_per_s: 105000}
