# Should a lab buy one four-GPU box, or rent? The prices are illustrative: put in your own quotes.
#   simdist plan plan-lab --plot plan.html
#   simdist plan plan-lab --budget 500      # too little to buy the box, so it rents
name: ResNet-50 on ImageNet, one box or the cloud
model: resnet50
cluster: {gpu: rtx4090, gpus_per_node: 4}
training: {global_batch: 2048, micro_batch: 64, precision: fp16}
run: {epochs: 90, dataset_samples: 1.28M}
price: {currency: USD}

plan:
  deadline: 12 h                  # overnight
  max_gpus: 32
  layout: written                 # plain data parallelism; leave this out to search for the fastest
  machines:
    own box:
      plan.gpus: [4]
      # It has work a third of the time. At a twentieth, the cloud wins. If you have it already, the purchase is 0.
      price: {purchase: 14k, lifetime: 3 years, utilisation: 0.33, power: 2.2 kW, kwh: 0.2}
    cloud T4: {cluster.preset: aws-g4dn.12xlarge, price.node_hour: 3.9}
    cloud A100: {cluster.preset: aws-p4d.24xlarge, price.node_hour: 22}
