# On every host: jaxres train tfds:imagenet2012 --data-dir gs://BUCKET/tensorflow_datasets \
#   --config experiments/imagenet_resnet50_pod.yaml --out gs://BUCKET/runs/resnet50
# Goyal et al. 2017, "Accurate, Large Minibatch SGD". Published: 76.26% top-1, with 32 images on each device.
# For another batch size, keep the rate at 0.1 for every 256 images. For ResNet-18, add --model resnet18.

model: resnet50
distributed: true
batch_size: 8192
epochs: 90
optimizer: sgd
nesterov: true
lr: 3.2
warmup_epochs: 5
milestones: [30, 60, 80]
weight_decay: 1.0e-4
label_smoothing: 0
min_area: 0.08
sync_norms: false
