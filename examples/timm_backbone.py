"""Train a head on a timm backbone, whose weights are downloaded once.

Usage: python examples/timm_backbone.py FRAMES
"""

import sys

import evolens

overrides = {"data.root": sys.argv[1], "model.backbone": "resnet18"}
run = evolens.fit(config="tabs.yaml", overrides=overrides)
metrics = evolens.test(evolens.export(run))
print(f"top-1 {metrics.top1:.1%} with {metrics.parameters:,} parameters")
