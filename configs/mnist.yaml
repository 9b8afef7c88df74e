# Train one genome on MNIST. Give yours with --model.genome.
data:
  builtin: mnist
  val_fraction: 0.1
  batch_size: 128
model:
  class_path: evolens.training.genome.GenomeClassifier
  init_args:
    genome: [C, 5, 2, 16, C, 3, 1, 24, C, 3, 2, 32, C, 3, 2, 48, F, 64]
    lr: 0.008
    weight_decay: 0.05
    label_smoothing: 0.1
    schedule: one_cycle
    muon: true
trainer:
  max_epochs: 10
monitor: null # a one-cycle schedule is at its best when it ends
