"""Users' transforms and torch Datasets, and the built-in data modules."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from evolens import EvolensError
from evolens.training.builtin_data import MNISTDataModule, TabDataModule
from evolens.training.datamodule import ImageData
from evolens.training.torch_dataset import TorchDatasetModule


def load_first_batch(parts, transform):
    """Return a transformed training batch, and the same images untransformed."""
    data = ImageData(root=str(parts), transform=transform)
    batch = next(iter(data.train_dataloader()))
    pixels = data.load().splits["train"].pixels[batch.indices]
    return batch.images, torch.tensor(pixels).movedim(3, 1).float()


def create_imgaug_inversion():
    iaa = pytest.importorskip("imgaug.augmenters", exc_type=ImportError)  # OpenCV may need libGL
    return iaa.Sequential([iaa.Lambda(lambda images, *_: [255 - image for image in images])])


@pytest.mark.parametrize(
    "create_transform",
    [
        lambda: v1.RandomInvert(1),
        lambda: [v2.ToDtype(torch.float32, scale=True), v2.RandomInvert(1)],
        lambda: v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.RandomInvert(1)]),
        create_imgaug_inversion,
    ],
)
def test_a_transform_replaces_the_default_policy(parts, create_transform):
    transformed, original = load_first_batch(parts, create_transform())
    assert torch.equal(transformed, 255 - original)


def test_each_image_gets_its_own_random_parameters(parts):
    torch.manual_seed(0)
    transformed, original = load_first_batch(parts, v2.RandomInvert(0.5))
    assert 5 < (transformed == original).flatten(1).all(dim=1).sum() < len(original) - 5


@pytest.mark.parametrize(
    "steps", [[v1.ToTensor()], [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])]]
)
def test_a_normalizing_transform_is_refused(parts, steps):
    with pytest.raises(EvolensError, match="normalizes its own input"):
        load_first_batch(parts, v1.Compose(steps))


@pytest.mark.parametrize("transform", [None, v1.ToTensor(), v1.PILToTensor(), np.asarray])
def test_a_torch_dataset_gives_the_pixels_and_classes_of_its_files(parts, transform):
    source = ImageFolder(parts, transform)
    train, test = Subset(source, range(0, 90, 2)), Subset(source, [1, 89])
    dataset = TorchDatasetModule(train, test=test).load()
    assert dataset.card.classes == ("good", "scratch", "stain")
    assert sum(map(len, dataset.splits.values())) == 47
    assert dataset.splits["test"].labels.tolist() == [0, 2]
    expected = np.asarray(Image.open(source.samples[89][0]))
    assert np.array_equal(dataset.splits["test"].pixels[1, ..., 0], expected)


def test_a_torch_datasets_groups_stay_in_one_split():
    indices = torch.arange(120)
    images = torch.randint(256, (120, 1, 8, 8), dtype=torch.uint8)
    dataset = TorchDatasetModule(TensorDataset(images, indices // 60, indices // 6)).load()
    groups = [
        {int(path.partition("#")[2]) // 6 for path in frames.paths}
        for frames in dataset.splits.values()
    ]
    assert all(groups) and sum(map(len, groups)) == 20


def test_images_of_mixed_sizes_and_modes_are_resized():
    rng = np.random.default_rng(0)
    shapes = [(20, 30), (40, 60, 3)] * 10
    items = [(rng.integers(256, size=shape, dtype=np.uint8), len(shape)) for shape in shapes]
    assert TorchDatasetModule(items, size=16).load().splits["train"].pixels.shape[1:] == (16, 16, 3)


def test_the_built_in_modules_bring_their_source_and_augmentation(parts):
    mnist = MNISTDataModule()
    assert (mnist.policy, len(mnist.load().splits["test"])) == ("digits", 10_000)
    tabs = TabDataModule(root=str(parts))
    assert (tabs.policy, tabs.settings.builtin, tabs.load().card.normal) == ("tabs", "tabs", "good")
