# TensorFlow's published benchmark on AWS K80s: from 32 to 64 GPUs, ResNet-152 went from 565 to only
# 981 images/s. It kept four servers. Compare tf-k80-inception3.
# An illustration, not a validation: the network is assumed, and simdist was fitted to these runs.
#   simdist explain tf-k80-resnet152 --gpus 32,64
name: ResNet-152 in TensorFlow on K80s
model: resnet152
cluster: {preset: aws-p2.8xlarge, nodes: 8}
software: {framework: tensorflow1, year: 2017}
training: {micro_batch: 32, precision: fp32, optimizer: sgd}
sync: {kind: ps, transport: grpc, servers: 4}
baselines:
  - {samples_per_s: 565, set: {cluster.nodes: 4}}
  - {samples_per_s: 981}
