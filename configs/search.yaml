# Evolve a network in 20 minutes: on MNIST, or on any --data.root. Other search configs build on this.
data:
  builtin: mnist
  val_fraction: 0.1
  batch_size: 128
  balance: 0.5
model:
  lr: 0.008
  weight_decay: 0.05
  label_smoothing: 0.1
  schedule: one_cycle
  muon: true
