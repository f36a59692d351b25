# What rescues a heavy model on 10 Gb Ethernet: RDMA in place of gRPC, or fewer bytes?
# An illustration, not a validation: the GPUs and the batches are assumed. RDMA here is RoCE.
#   simdist predict 10gbe --compare
#   simdist explain 10gbe
name: Eight machines on 10 Gb Ethernet
model: vgg16
cluster:
  gpu: p100-pcie
  nodes: 8
  gpus_per_node: 1
  network: {kind: ethernet, bandwidth: 10 Gb/s}
sync: {kind: ps, transport: grpc}
compare:
  gradients:
    gRPC: {}
    RDMA: {cluster.network.kind: roce, sync.transport: rdma}
    16-bit: {sync.compression: fp16}
    1-bit: {sync.compression: 1bit}
    block momentum: {sync: {kind: local-sgd, transport: mpi, block_momentum: true, period: 64}}
  model:
    VGG-16: {model: vgg16, training.micro_batch: 32}
    speech: {model: distbelief-speech, training.micro_batch: 1024}
