# Racks, B200 nodes or MI355X for a mixture of experts? The prices are illustrative: put in your own quotes.
#   simdist plan plan-experts
name: Qwen3 235B-A22B on 1T tokens
model: Qwen/Qwen3-235B-A22B
cluster: {preset: gb200-nvl72, nodes: 64}
software: megatron
training: {global_batch: 1024, seq_len: 4096, precision: bf16}
parallel: {pipeline: 4, expert: 32}   # for `simdist predict`; the plan searches
sync: {sharding: zero1}
run: {tokens: 1T, checkpoint_time: 30 s}
price: {currency: USD}

plan:
  deadline: 60 days
  gpus: [256]
  machines:
    GB200 racks: {cluster.preset: gb200-nvl72, price.gpu_hour: 8}
    B200: {cluster.preset: hgx-b200, price.gpu_hour: 5.3}
    MI355X: {cluster.preset: amd-mi355x, price.gpu_hour: 4.5}
