# Written by `simdist capture`, from: python captioner.py
version: 1
name: captioner.py
model: {capture: captioner.capture}
cluster: {preset: dgx-h100, nodes: 2, gpus_per_node: 8}
