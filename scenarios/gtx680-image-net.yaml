# DistBelief's 1.7B-parameter image net on twelve GTX 680s in three servers, in place of CPU machines.
# An illustration, not a validation: the network is assumed, and so are cards of 4 GB; it does not fit in 2.
#   simdist explain gtx680-image-net
name: A locally connected image net on 12 GTX 680s
model: distbelief-image
cluster:
  gpu: {name: GTX 680 with 4 GB, memory_gib: 4, mem_bw_gbs: 192, fp32_tflops: 3.09, generation: kepler, sms: 8}
  nodes: 3
  gpus_per_node: 4
  network: {kind: infiniband, bandwidth: 56 Gb/s}
software: other
parallel: {tensor: 12}
