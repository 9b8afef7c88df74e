# The published tab classifier: B3 from scratch. It needs a GPU, or days.
model:
  pretrained: false
  head: plain
  normalise: [0.2117, 0.2194]
  lr: 0.001
data:
  size: 512
  channels: 3
  batch_size: 64
  augment: classic
trainer:
  max_epochs: 200
  check_val_every_n_epoch: 10
monitor: val_top1
rescue: "off"
