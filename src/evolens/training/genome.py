"""The LightningModule that builds its network from a genome."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import center_crop

from evolens.core.card import Card
from evolens.core.errors import require
from evolens.evolution.genome import Padding, Shape, check_genes, parse_genome
from evolens.nets.base import Normalize, get_input_shape
from evolens.nets.genome import GenomeNet
from evolens.training.batches import Batch
from evolens.training.module import Classifier
from evolens.training.optim.muon import Muon


class GenomeClassifier(Classifier):
    """Trains the network that a genome describes.

    Args:
        genome: The layers, as in "['C', 3, 1, 32, 'P', 2, 2, 'F', 64]" or "C3,1,32 P2,2 F64".
        padding: `half` pads by kernel // 2. `keep` pads so that no stride shrinks the map.
        batch_norm: Normalize after each convolution and hidden linear layer.
        muon: Train the hidden weights with Muon, which needs fewer steps than AdamW.
    """

    def __init__(
        self,
        genome: list[str | int] | str,
        padding: Padding = "half",
        batch_norm: bool = True,
        muon: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(
            not muon or self.sgd_after is None, "model.muon", "false with --model.sgd_after", muon
        )
        self.genome = parse_genome(genome)
        check_genes(self.genome)
        self.padding, self.batch_norm, self.muon = padding, batch_norm, muon

    def network(self, card: Card, fresh: bool) -> nn.Module:
        # Images are mostly dark: digits on black, or parts on an unlit belt.
        normalizer = Normalize(mean=0.2, std=0.3)
        return self._create_net(card, normalizer, get_input_shape(card))

    def _create_net(self, card: Card, normalizer: nn.Module, shape: Shape) -> GenomeNet:
        options = self.padding, self.batch_norm
        return GenomeNet(self.genome, shape, len(card.classes), normalizer, *options)

    def compute_logits(self, batch: Batch) -> Tensor:
        images, size = batch.images, get_input_shape(self.card)[1:]
        if images.shape[2:] != size:  # a crop, which gets black edges: linear layers fix the size
            images = center_crop(images, list(size))
        return self.forward(images).logits

    def create_optimizer(self) -> torch.optim.Optimizer:
        if not self.muon:
            return super().create_optimizer()
        # The first layer, the output layer and depthwise filters train better with AdamW.
        hidden = [p for p in self.net.parameters() if p.ndim > 1][1:-1]
        return Muon(self.net, [p for p in hidden if p.shape[1] > 1], self.lr, self.weight_decay)
