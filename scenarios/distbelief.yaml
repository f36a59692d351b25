# DistBelief's two nets, each split over more and more CPU machines (Dean et al., 2012). They report that
# speech is fastest on 8 machines, at 2.2×, and that the image net passes 12× on 81.
# An illustration, not a validation: the machines are unknown, so one guess serves both nets. It is
# simdist's usual CPU on 10 Gb Ethernet; both are faster than those of 2012, so only the shapes compare.
#   simdist explain distbelief
#   simdist predict distbelief --set cluster.nodes=81 --set parallel.tensor=81 --set model=distbelief-image
name: DistBelief's speech net on 32 machines
model: distbelief-speech
cluster:
  gpu: cpu
  nodes: 32
  network: {kind: ethernet, bandwidth: 10 Gb/s}
software: other
parallel: {tensor: 32}
