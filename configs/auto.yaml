# Chooses the recipe from the data; from good images only, it trains an anomaly model.
minutes: 20
model:
  class_path: evolens.training.blend.BlendClassifier
  init_args: # these apply to a fine-tuned backbone
    lr: 0.003
    weight_decay: 0.05
    label_smoothing: 0.05
    schedule: one_cycle
data:
  val_fraction: 0.15
trainer:
  devices: 1
monitor: null # a one-cycle schedule is at its best when it ends
