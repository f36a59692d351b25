# Four machines with an asynchronous parameter server, and each step takes over twice as long as on one.
# An illustration, not a validation: the GPU, the network, the frames and the loader's rate are assumed.
#   simdist explain slow-detector
name: A detector behind an asynchronous gRPC server
model: googlenet
cluster:
  gpu: titan-x
  nodes: 4
  gpus_per_node: 1
  network: {kind: ethernet, bandwidth: 10 Gb/s}
software: {framework: tensorflow1, year: 2016, launcher: per-job}  # one master drives every worker
training: {micro_batch: 1, image_size: 544, optimizer: momentum}
sync: {kind: ps, mode: async, transport: grpc, servers: 1, colocated: false}
input: {samples_per_s: 60, shared: true, feed: rpc, prefetch: false}  # one pipeline, fed step by step
