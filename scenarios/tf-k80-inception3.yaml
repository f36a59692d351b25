# TensorFlow's published benchmark on AWS K80s: from 32 to 64 GPUs, Inception v3 went from 902 to
# 1,783 images/s, with four servers and then six. Compare tf-k80-resnet152.
# An illustration, not a validation: the network is assumed, and simdist was fitted to these runs.
#   simdist explain tf-k80-inception3 --gpus 32,64
name: Inception v3 in TensorFlow on K80s
model: inception3
cluster: {preset: aws-p2.8xlarge, nodes: 8}
software: {framework: tensorflow1, year: 2017}
training: {micro_batch: 64, precision: fp32, optimizer: sgd}
sync: {kind: ps, transport: grpc, servers: 6}
baselines:
  - {samples_per_s: 902, set: {cluster.nodes: 4, sync.servers: 4}}
  - {samples_per_s: 1783}
