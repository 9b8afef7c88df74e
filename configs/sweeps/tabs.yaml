# Tune the tab recipe: evolens sweep tabs --data.root DIR
program: evolens
command: [python, -m, "${program}", fit, --config, tabs.yaml, --wandb, online, "${args}"]
method: bayes
metric: { name: val_macro_f1, goal: maximize }
early_terminate: { type: hyperband, min_iter: 4, eta: 2 } # counted in epochs
parameters:
  model.lr: { distribution: log_uniform_values, min: 0.0005, max: 0.02 }
  model.variant: { values: [b0, b1, b2, b3] }
  data.size: { values: [224, 320, 448] }
  data.strength: { distribution: uniform, min: 0.0, max: 1.5 }
