version: 1
include: imported.yaml
name: Llama 3 8B on four nodes
seed: 7
cluster:
  nodes: 4
  interconnect: nvswitch
  network: {bandwidth: 10 Gb/s, latency: 50 us, mtu: 9000}
  slow_gpus: {3: 0.8}
  jitter: 0.02
software.attention: flash2
training: {precision: bf16, optimizer: adam}
sync: {bucket: 25 MiB, compression: fp16, prefetch: 2}
input: {samples_per_s: 500, sample_size: 16 kB}
run: {tokens: 2T, checkpoint_time: 2 min, checkpoint_interval: 3 h, failures_per_gpu_year: 0.2}
price: {currency: EUR, gpu_hour: 1.5, purchase: 150k, lifetime: 3 years, power: 6.5 kW, kwh: 0.25}
baselines:
  - {samples_per_s: 6.5, set: {cluster.nodes: 1, cluster.slow_gpus: null}}
compare:
  recomputation:
    all: {}
    selective: {training.recompute: selective}
