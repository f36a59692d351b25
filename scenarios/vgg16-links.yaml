# VGG-16 from its measured per-layer V100 times: three strategies over four kinds of link.
#   simdist predict vgg16-links --gpus 1,2,4,8,16,32,64 --compare
name: VGG-16 on V100s
model:
  profile: profiles/vgg16-v100.csv
cluster:
  gpu: v100-16gb-sxm
  nodes: 8
  gpus_per_node: 8
  interconnect: nvlink-mesh
  network: {kind: infiniband, bandwidth: 100 Gb/s, nics: 1}
training: {micro_batch: 128, precision: fp32}

compare:
  link:
    # The two PCIe boxes are joined by the InfiniBand above once the job outgrows one.
    plain PCIe: {cluster.interconnect: {kind: pcie3, p2p: false}}
    13 GB/s peer-to-peer: {cluster.interconnect: {kind: pcie3, bandwidth: 13 GB/s, gpus_per_socket: 8}}
    100 Gb InfiniBand: {}
    1 Gb cloud: {cluster.network: {kind: ethernet, bandwidth: 1 Gb/s}}
  strategy:
    all-reduce: {}
    parameter server: {sync.kind: ps}
    pipeline: {parallel.pipeline: 2, training.accumulation: 8}
