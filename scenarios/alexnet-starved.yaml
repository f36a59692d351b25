# AlexNet gains nothing from four GPUs, because the loader supplies 1,400 images/s.
# An illustration, not a validation: the GPU and the batch are assumed.
#   simdist explain alexnet-starved --gpus 1,4
name: AlexNet behind a slow loader
model: alexnet
cluster: {gpu: titan-x-pascal, gpus_per_node: 4}
training: {micro_batch: 128}
input: {samples_per_s: 1400}
