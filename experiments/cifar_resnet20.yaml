# jaxres train tfds:cifar10 --val tfds:cifar10:test --config experiments/cifar_resnet20.yaml --out runs/resnet20
# He et al. 2016, section 4.2: 64,000 steps, falling at 32,000 and 48,000. Published: 91.25% on the test set.
# That figure is of the last model, so compare it with runs/resnet20/last.

model: resnet20
batch_size: 128
epochs: 164
optimizer: sgd
lr: 0.1
milestones: [82, 123]
warmup: 0
weight_decay: 1.0e-4
decay_scale: {"**": 1}
label_smoothing: 0
pad: 4
