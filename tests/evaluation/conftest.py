import numpy as np
import pytest

from evolens.core.card import Card
from evolens.core.decision import Predictions
from evolens.core.decoding import Preprocessing


@pytest.fixture
def make_card():
    def make(classes=("ok", "crack", "dent"), normal="ok", **fields):
        fields.setdefault("names", classes)
        return Card(classes=classes, normal=normal, preprocessing=Preprocessing(8, 8), **fields)

    return make


@pytest.fixture
def sample_outputs():
    """Sample the predictions, labels and groups of a simulated network. Class 0 is normal.

    Frames of one group share most of their noise. With one frame a group and balanced classes,
    the calibrated logits are exactly `separation` times these.
    """

    def sample(group_count, seed=0, class_count=3, separation=2.0, shots=1, normal_share=None):
        rng = np.random.default_rng(seed)
        labels = rng.integers(class_count, size=group_count)
        if normal_share is not None:
            labels = rng.integers(1, class_count, size=group_count)
            labels *= rng.random(group_count) > normal_share
        groups = np.repeat(np.arange(group_count), rng.integers(1, shots + 1, size=group_count))
        noise = rng.normal(size=(group_count, class_count))
        logits = (noise + separation * np.eye(class_count)[labels])[groups]
        logits += 0.2 * (shots > 1) * rng.normal(size=logits.shape)
        embedding = rng.normal(size=(len(groups), 8))
        predictions = Predictions(logits.astype(np.float32), embedding.astype(np.float32))
        return predictions, labels[groups], groups

    return sample
