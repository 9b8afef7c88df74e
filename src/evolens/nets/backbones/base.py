"""The backbone protocol: seven stages in sequence, each of which yields one feature level."""

from typing import NamedTuple

from torch import Tensor, nn

STAGE_COUNT = 7


class Stage(nn.Module):
    """A segment of a backbone. Its output has shape `(batch_size, channels, ...)`.

    The first stage takes normalized NCHW images, and every other its predecessor's output.
    """

    channels: int

    def to_feature_map(self, output: Tensor) -> Tensor:
        """Convert this stage's `output` to shape `(batch_size, channels, rows, columns)`."""
        return output

    def load_weights_from(self, source: Stage) -> None:
        """Copy the weights of `source`, the same stage of a backbone for any input size."""
        self.load_state_dict(source.state_dict())


class Backbone(NamedTuple):
    """A feature extractor.

    Attributes:
        stages: `STAGE_COUNT` stages. Level `n` is the feature map of `stages[n - 1]`.
        neck: The layers between the last level and the plain head's pooling.
        neck_channels: The channel count of the output of `neck`.
    """

    stages: list[Stage]
    neck: nn.Module
    neck_channels: int
