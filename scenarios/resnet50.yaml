# ResNet-50 in mixed precision on cloud V100s.
#   simdist predict resnet50 --gpus 1,8,32,128,512
name: ResNet-50 on AWS p3
model: resnet50
cluster: {preset: aws-p3.16xlarge, nodes: 4}
training: {micro_batch: 128, precision: fp16}
