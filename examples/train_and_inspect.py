"""Train, test and export a model, and classify images with it.

Usage: python examples/train_and_inspect.py FRAMES, after `evolens synth FRAMES` or with your own.
"""

import sys
from pathlib import Path

import evolens

root = Path(sys.argv[1])
run = evolens.fit(config="tabs.yaml", overrides={"data.root": root})
metrics = evolens.test(run)
print(f"top-1 {metrics.top1:.1%} on {metrics.count} test images")

inspector = evolens.Inspector(evolens.export(run))
verdicts = inspector.inspect(sorted(root.rglob("*.png"))[:3])
for verdict in verdicts:
    print(verdict.path, verdict.label)
