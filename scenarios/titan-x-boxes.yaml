# Boxes of eight Titan Xs with 13 GB/s peer-to-peer: is a second box, or a fourth, worth having?
# An illustration, not a validation: the batch and the cloud link's noise are assumed.
#   simdist predict titan-x-boxes --gpus 8,16,32 --compare
#   simdist explain titan-x-boxes --gpus 8,32 --efficiency 90%
name: Titan X boxes on a 1 Gb cloud link
model: resnet50
cluster:
  preset: titan-x-box
  nodes: 4
  network: {kind: ethernet, bandwidth: 1 Gb/s, variation: 0.2}
training: {micro_batch: 32}
compare:
  link:
    100 Gb InfiniBand: {cluster.network: {kind: infiniband, bandwidth: 100 Gb/s, variation: 0}}
    noisy 1 Gb cloud: {}
  model:
    ResNet-50: {model: resnet50}
    VGG-16: {model: vgg16}
