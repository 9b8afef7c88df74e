"""Small networks with random weights."""

import torch
from torch import nn

from evolens.core.card import Card
from evolens.core.decoding import Preprocessing
from evolens.training.efficientnet import EfficientNetClassifier

RESNET, VIT = "resnet18", "vit_small_patch14_reg4_dinov2.lvd142m"


def estimate_batch_norm(net, images):
    """Set the running statistics, without which a random network's output vanishes."""
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    with torch.no_grad():
        net(images)
    return net.eval()


def create_net(backbone=None, size=(64, 64), channels=1, **options):
    """Return a three-class `BackboneNet` in eval mode, on B0 unless `backbone` names a model."""
    torch.manual_seed(0)
    module = EfficientNetClassifier("b0", backbone=backbone, width=8, **options)
    names = ("good", "scratch", "stain")
    module.build(Card(names, names, "good", Preprocessing(*size, channels)), fresh=False)
    nn.init.normal_(module.net.head.output.weight)
    return estimate_batch_norm(module.net.eval(), 255 * torch.rand(8, channels, *size))
