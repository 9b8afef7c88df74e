"""The data modules of the two built-in data sets, and templates for your own."""

from typing import Any

from evolens.training.augment import Policy
from evolens.training.datamodule import ImageData


class MNISTDataModule(ImageData):
    """The packaged MNIST, or other digits at `root`, with small affine augmentation."""

    def __init__(self, batch_size: int = 128, augment: Policy = "digits", **kwargs: Any) -> None:
        kwargs.pop("builtin", None)
        super().__init__(batch_size, augment, builtin="mnist", **kwargs)


class TabDataModule(ImageData):
    """Synthetic battery-tab frames, or a camera's at `root`, with label-preserving augmentation.

    The nine class names are in `evolens.data.tab_classes`, since `audit` needs them without torch.
    """

    def __init__(self, augment: Policy = "tabs", balance: float = 0.6, **kwargs: Any) -> None:
        kwargs.pop("builtin", None)
        super().__init__(augment=augment, balance=balance, builtin="tabs", **kwargs)
