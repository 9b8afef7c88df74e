"""The settings of one `search`, and the identity that its journal stores."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evolens.evolution.journal import Journal
from evolens.evolution.settings import SearchSettings
from evolens.nets.backbones.efficientnet import Variant
from evolens.training.datamodule import ImageData
from evolens.training.run_config import RunConfig, get_data_arguments

# A journal key, like the one about latency below: rewording either disables its check.
FINGERPRINT_KEY = "the checksum of the data (--data.root, --teacher)"


@dataclass(frozen=True, kw_only=True)
class SearchConfig(RunConfig):
    """The parsed settings of a `search`.

    Args:
        data: The data module.
        settings: The objectives, operators and time budget.
        model_arguments: The keyword arguments of each candidate's GenomeClassifier.
        trainer_arguments: Those that each candidate's Trainer receives unchanged.
        devices: --trainer.devices, among which the workers are distributed.
        epochs: The epochs of a candidate's first training; None derives them from the image size.
        worker_count: --workers.
        cluster: The address of a Dask scheduler.
        teacher: The directory of a finished `fit`.
        teacher_stages: How many of its stages the candidates reuse.
        pretrained: Whether the genomes grow on pretrained stages; None decides from the data.
        pretrained_variant: Their EfficientNet; None decides from the limits.
        pretrained_weights: A local file of its weights, which replaces the download.
        fold_count: --folds.
        identity_flags: The settings, by flag, that must not change within one journal.
        default_identity_flags: Their defaults.
    """

    data: ImageData
    settings: SearchSettings
    model_arguments: dict[str, Any]
    trainer_arguments: dict[str, Any]
    devices: list[int] | str | int
    epochs: int | None
    worker_count: int | None
    cluster: str | None
    teacher: str | None
    teacher_stages: int | None
    pretrained: bool | None
    pretrained_variant: Variant | None
    pretrained_weights: str | None
    fold_count: int | None
    identity_flags: Mapping[str, Any]
    default_identity_flags: Mapping[str, Any]

    @property
    def data_arguments(self) -> dict[str, Any]:
        """The keyword arguments of each candidate's ImageData."""
        return get_data_arguments(self.data)

    def get_identity(self, fingerprint: str) -> dict[str, Any]:
        """Return what must stay the same for earlier results to be comparable with later ones."""
        return {
            **self.identity_flags,
            FINGERPRINT_KEY: fingerprint,
            "measuring latency (--cost)": self.settings.measures_latency,
        }

    def read_journal(self, path: Path) -> Journal:
        """Read a journal, in whose identity a flag that is absent counts as its default."""
        journal = Journal(path)
        if journal.identity is not None:
            journal.identity = {**self.default_identity_flags, **journal.identity}
        return journal
