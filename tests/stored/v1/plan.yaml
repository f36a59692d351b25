model: resnet50
cluster: {gpu: rtx4090, gpus_per_node: 4}
training: {global_batch: 1024, micro_batch: 64}
run: {epochs: 90, dataset_samples: 1.28M}
plan:
  deadline: 2 days
  budget: 1.5k
  max_gpus: 8
  layout: written
  batch: fixed
  machines:
    own: {plan.gpus: [4], price: {purchase: 12k, utilisation: 0.5}}
    rented: {cluster: aws-g4dn.12xlarge, price.node_hour: 4}
  networks:
    fast: {cluster.network: {kind: ethernet, bandwidth: 50 Gb/s}, price.network_node_hour: 0.5}
