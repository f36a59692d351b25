# An LSTM language model that does not fit in 12 GB: a smaller batch, a shorter unroll, or two GPUs?
# An illustration, not a validation: the model's sizes and the batch are assumed.
#   simdist explain lm-out-of-memory
name: A language model on one 12 GB GPU
model: lstm-lm
cluster: {gpu: titan-x, gpus_per_node: 1}
training: {micro_batch: 128, seq_len: 35}
