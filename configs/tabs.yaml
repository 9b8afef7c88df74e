# Image-quality faults, where brightness, sharpness, direction, position and length are the labels.
model:
  levels: [2, 3, 5, 7]
  frozen: 7
  reuse: 8
  position: true
  lr: 0.005
  weight_decay: 0.05
  label_smoothing: 0.05
  schedule: one_cycle
data:
  size: 320
  augment: tabs
  balance: 0.5
trainer:
  max_epochs: 16
monitor: null
