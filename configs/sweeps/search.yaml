# Tune the genetic algorithm, with the same time for each trial: evolens sweep search
program: evolens
command: [python, -m, "${program}", search, --minutes, "5", --wandb, online, "${args}"]
method: bayes
metric: { name: val_top1, goal: maximize } # the winner's
parameters:
  population: { values: [8, 12, 24] }
  selection: { values: [tournament, roulette] }
  crossover_rate: { distribution: uniform, min: 0.0, max: 0.8 }
  mutation_rate: { distribution: uniform, min: 0.3, max: 1.0 }
  short_images: { values: [4096, 8192, 16384] }
