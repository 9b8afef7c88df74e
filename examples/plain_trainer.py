"""Train with a Trainer of your own, then calibrate, test and export the result.

Usage: python examples/plain_trainer.py FRAMES
"""

import sys

from lightning.pytorch import Trainer, seed_everything

import evolens
from evolens.training.datamodule import ImageData
from evolens.training.genome import GenomeClassifier

seed_everything(0)
module = GenomeClassifier("C3,2,16 C3,2,32 F32", lr=0.01)
data = ImageData(root=sys.argv[1], size=32, batch_size=8)
trainer = Trainer(max_epochs=5, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(module, data)

run = evolens.create_run(trainer, out="runs/plain")
metrics = evolens.test(run)
model_path = evolens.export(run)
print(f"top-1 {metrics.top1:.1%}: {model_path}")
