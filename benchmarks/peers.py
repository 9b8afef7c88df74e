"""The simple recipes that `auto.yaml` is compared with. Each uses a finished run's split.

Every function returns the class probabilities of the test frames.
"""

import copy
import time
import warnings

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision import transforms

from evolens.nets.base import get_input_shape
from evolens.nets.blend import Extractor
from evolens.training.feature_store import FeatureStore

PENALTIES = (1000, 100, 10, 1, 0.1)
LARGE_SET_COUNT = 3000  # above it, one fold tunes the penalty
FINE_TUNING_SIDE, MAX_STALE_EPOCHS = 300, 3


def pool_features(card, recipe, frames):
    """Return the spatial mean and maximum of each of the recipe's levels, by level."""
    extractor = Extractor(recipe, card.preprocessing.channels, True, {})
    store, batches = FeatureStore(extractor, get_input_shape(card), len(frames)), []
    for start in range(0, len(frames), 16):
        levels = [x.float() for x in store.get_or_compute(frames.pixels[start : start + 16])]
        batches.append([torch.cat([x.mean((2, 3)), x.amax((2, 3))], 1) for x in levels])
    by_level = (torch.cat(level).numpy() for level in zip(*batches, strict=True))
    return dict(zip(recipe.levels, by_level, strict=True))


def predict_by_logistic_regression(card, recipe, train, test):
    """Frozen features of level 5 or 7. Cross-validation chooses the level and the penalty."""
    train_features, test_features = (pool_features(card, recipe, x) for x in (train, test))

    def fit_predict(level, penalty, rows, inputs):
        regression = LogisticRegression(alpha=penalty, max_iter=200)
        if train.targets.ndim == 2:
            regression = OneVsRestClassifier(regression)
        model = make_pipeline(StandardScaler(), regression)
        model.fit(train_features[level][rows], train.targets[rows])
        probabilities = np.full((len(inputs), len(card.classes)), 1e-9)
        probabilities[:, model.classes_] = model.predict_proba(inputs)
        return probabilities

    def compute_loss(setting):
        losses = []
        for rows, held_out in folds[: 1 if len(train) > LARGE_SET_COUNT else None]:
            predicted = fit_predict(*setting, rows, train_features[setting[0]][held_out])
            targets = train.targets[held_out]
            if targets.ndim == 2:
                losses.append(log_loss(targets.ravel(), predicted.ravel()))
            else:
                losses.append(log_loss(targets, predicted, labels=range(len(card.classes))))
        return np.mean(losses)

    with warnings.catch_warnings(action="ignore"):
        folds = list(StratifiedGroupKFold(4).split(train.labels, train.labels, train.groups))
        settings = [(level, value) for level in (5, 7) for value in PENALTIES]
        level, penalty = min(settings, key=compute_loss)
        return fit_predict(level, penalty, slice(None), test_features[level])


def predict_by_fine_tuning(card, splits, max_seconds):
    """timm's B3, trained until the validation loss stops improving, or for `max_seconds`."""
    torch.manual_seed(0)
    net = timm.create_model("tf_efficientnet_b3.ns_jft_in1k", True, num_classes=len(card.classes))
    net.to(memory_format=torch.channels_last)
    height, width = splits["train"].pixels.shape[1:3]
    scale = min(4, FINE_TUNING_SIDE / (height * width) ** 0.5)
    normalize = transforms.Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    resize = transforms.Resize((round(scale * height), round(scale * width)))
    preprocess = transforms.Compose([resize, transforms.ToTensor(), normalize])
    is_multilabel = card.task == "multilabel"
    compute_loss = torch.nn.BCEWithLogitsLoss() if is_multilabel else torch.nn.CrossEntropyLoss()

    def iterate_batches(split, order):
        frames = splits[split]
        for rows in np.array_split(order, -(-len(order) // 16)):
            images = [Image.fromarray(x.squeeze()).convert("RGB") for x in frames.pixels[rows]]
            targets = torch.tensor(frames.targets[rows])
            yield (
                torch.stack(list(map(preprocess, images))),
                1.0 * targets if is_multilabel else targets,
            )

    @torch.no_grad()
    def predict(split):
        batches = iterate_batches(split, np.arange(len(splits[split])))
        pairs = [(net.eval()(images), targets) for images, targets in batches]
        return [torch.cat(column) for column in zip(*pairs, strict=True)]

    optimizer, rng = torch.optim.AdamW(net.parameters(), 3e-4), np.random.default_rng(0)
    deadline, losses, best_weights = time.monotonic() + max_seconds, [], None
    while not losses or (
        time.monotonic() < deadline and len(losses) - np.argmin(losses) <= MAX_STALE_EPOCHS
    ):
        for images, targets in iterate_batches("train", rng.permutation(len(splits["train"]))):
            optimizer.zero_grad()
            compute_loss(net.train()(images), targets).backward()
            optimizer.step()
            if time.monotonic() > deadline:
                break
        losses.append(float(compute_loss(*predict("val"))))
        if losses[-1] == min(losses):
            best_weights = copy.deepcopy(net.state_dict())
    net.load_state_dict(best_weights)
    logits = predict("test")[0]
    return (logits.sigmoid() if is_multilabel else logits.softmax(dim=1)).numpy()
