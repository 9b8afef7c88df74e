"""Selection of a backbone by a module's settings."""

from evolens.core.decoding import Preprocessing
from evolens.nets.backbones.base import Backbone
from evolens.nets.backbones.efficientnet import Variant, create_efficientnet, split_efficientnet
from evolens.nets.backbones.pretrained import load_efficientnet_weights


def create_backbone(
    variant: Variant,
    timm_name: str | None,
    preprocessing: Preprocessing,
    pretrained: bool = False,
    weights_file: str | None = None,
) -> Backbone:
    """Create timm's model `timm_name`, or without one the EfficientNet `variant`.

    Args:
        preprocessing: Gives the input's size and channel count.
        pretrained: Load pretrained weights. Otherwise they are random and nothing is downloaded.
        weights_file: A local file of the pretrained weights, which replaces the download.
    """
    size = preprocessing.height, preprocessing.width
    if timm_name is not None:
        # Importing timm takes about a second.
        from evolens.nets.backbones.timm_models import create_timm_backbone

        return create_timm_backbone(timm_name, size, pretrained, weights_file)
    net = create_efficientnet(variant, size)
    if pretrained:
        load_efficientnet_weights(net, variant, weights_file)
    return split_efficientnet(net, preprocessing.channels)
