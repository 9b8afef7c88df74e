# Surface defects, where flips and lighting change no label.
model:
  levels: [3, 4, 5]
  frozen: 5
  reuse: 4
  width: 128
  noise: 0.7
  overlay: 0.5
  normalise: null
  mirror: true
  lr: 0.005
  weight_decay: 0.05
  label_smoothing: 0.05
  schedule: one_cycle
data:
  size: [288, 448]
  letterbox: true
  val_fraction: 0.15
  augment: defects
  balance: 0.6
trainer:
  max_epochs: 12
monitor: null # a one-cycle schedule is at its best when it ends
