# One parameter server for eight workers, against four shards and against four replicas.
# An illustration, not a validation: the model and the machines are assumed.
#   simdist predict servers --compare
#   simdist explain servers
name: ResNet-50 with dedicated parameter servers
model: resnet50
cluster:
  gpu: v100-16gb-pcie
  nodes: 8
  gpus_per_node: 1
  network: {kind: ethernet, bandwidth: 10 Gb/s}
training: {micro_batch: 64}
sync: {kind: ps, servers: 1, colocated: false, overlap: false}
compare:
  servers:
    one: {}
    four shards: {sync.servers: 4}
    four replicas: {sync.server_replicas: 4}
  overlap:
    without: {}
    with: {sync.overlap: true}
