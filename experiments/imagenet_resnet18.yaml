# jaxres train tfds:imagenet2012 --config experiments/imagenet_resnet18.yaml --out runs/resnet18
# From lists, in place of the TFDS set: train.txt --root ILSVRC/train --val val.txt --val-root ILSVRC/val
# torchvision's 90-epoch recipe. Published for its IMAGENET1K_V1 weights: 69.76% top-1.

model: resnet18
batch_size: 256
epochs: 90
optimizer: sgd
lr: 0.1
milestones: [30, 60]
warmup: 0
weight_decay: 1.0e-4
decay_scale: {"**": 1}
label_smoothing: 0
min_area: 0.08
checkpoint_every: 1000
