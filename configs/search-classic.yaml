# The classic genetic search on MNIST. It needs a GPU, or weeks.
space: classic
cost: none
population: 10
generations: 50
stop_at: 0.995
selection: roulette
elitist: false
crossover_rate: 0.8
mutation_rate: 0.1
playoff: 0
strengths: [0]
final_epochs: 10
data:
  batch_size: 64
  augment: none
  balance: 0
model:
  padding: keep
  batch_norm: false
  muon: false
  lr: 0.001
  weight_decay: 0
  label_smoothing: 0
  schedule: constant
trainer:
  max_epochs: 10
