# What does it take to train a 70B model on 2T tokens in 30 days? The prices are illustrative: put in
# your own quotes. Every machine and size gets its own best layout, so this takes half a minute.
#   simdist plan plan-70b --plot plan.html
name: Llama 3 70B on 2T tokens
model: llama3-70b
cluster: {preset: dgx-h100, nodes: 128}
software: megatron
training: {global_batch: 512, seq_len: 8192, precision: bf16}   # 4M tokens a step, at every size
parallel: {tensor: 4, sequence: true, pipeline: 8}              # for `simdist predict`; the plan searches
sync: {sharding: zero1}
run: {tokens: 2T, checkpoint_time: 30 s}
price: {currency: USD}

plan:
  deadline: 30 days
  gpus: [256, 512, 1024, 2048]
  machines:
    A100: {cluster.preset: dgx-a100, price.gpu_hour: 1.4}
    H100: {cluster.preset: dgx-h100, price.gpu_hour: 2.5}
    B200: {cluster.preset: dgx-b200, price.gpu_hour: 5.3}
