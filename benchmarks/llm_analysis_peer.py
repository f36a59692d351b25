"""Prints the CPU seconds that llm-analysis takes over the benchmark's GPT-3, after another question.

The call is `train` in llm_analysis/analysis.py of release 0.2.2. That pins an old huggingface-hub, so it
needs a Python of its own.
"""

import time

from llm_analysis.analysis import train

train("gpt2", "v100-sxm-32gb", log_level="ERROR", batch_size_per_gpu=1, seq_len=128, pp_size=2, dp_size=8)
start_s = time.process_time()
train(
    "megatron-lm-175b",
    "a100-sxm-80gb",
    log_level="ERROR",
    batch_size_per_gpu=1,
    gradient_accumulation_steps=192,
    seq_len=2048,
    activation_recomputation=2,  # full
    tp_size=8,
    pp_size=16,
    dp_size=8,
    sp_size=1,
)
print(time.process_time() - start_s)
