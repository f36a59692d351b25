# Written by `simdist import`. Edit it, or name it under `include` in a scenario of yours.
version: 1
model:
  name: Qwen/Qwen3-0.6B                 # --set
cluster:
  gpu: l4                               # --set
  gpus_per_node: 1                      # --set
training:
  seq_len: 256                          # --set
  lengths: tuned-chats.lengths.txt      # chats.jsonl
  lora_rank: 8                          # --set
  lora_targets: "q_proj,v_proj"         # --set
  base_weights: nf4                     # --set
