# tabs.yaml at 512 px and longer.
model:
  levels: [3, 4]
  head: blend
  frozen: 7
  reuse: 7
  fade: 0.5
  other_fault_weight: 0.3
  lr: 0.005
  weight_decay: 0.5
  label_smoothing: 0.05
  schedule: one_cycle
data:
  size: 512
  augment: tabs
  balance: 0.6
trainer:
  max_epochs: 60
monitor: null # a one-cycle schedule is at its best when it ends
