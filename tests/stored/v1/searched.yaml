version: 1
model: {name: gpt2}
cluster:
  gpu: a100-80gb-sxm
  nodes: 1
  gpus_per_node: 2
  interconnect: {gpus_per_switch: 2, gpus_per_socket: 4}
training: {micro_batch: 8, global_batch: 16, accumulation: 1}
sync: {sharding: zero2}
