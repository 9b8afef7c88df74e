"""A verdict with the data behind it, from which heat maps and drift statistics are derived."""

import io
import math
from dataclasses import dataclass, replace

from evolens.core.card import Card
from evolens.core.decision import Floats, Predictions
from evolens.core.decoding import ImageDecoder, Pixels
from evolens.runtime.heatmap import blend_evidence, convert_to_image
from evolens.runtime.regions import FrameGeometry, compute_evidence
from evolens.runtime.verdicts import Verdict

_OVERLAY_PIXELS, _MAX_OVERLAY_SIDE = 512**2, 4096


@dataclass(frozen=True)
class Examination:
    """A verdict, with the card of the model that gave it and the network's input and outputs."""

    verdict: Verdict
    card: Card
    frame: Pixels  # (height, width, channels)
    predictions: Predictions  # a batch of one
    geometry: FrameGeometry

    def compute_evidence(self) -> Floats | None:
        """Return the maximum of the labels' evidence maps, shape `(rows, columns)`.

        A frame that passed has no labels, and gets its likeliest fault's. None without maps.
        """
        if self.predictions.maps is None:
            return None
        indices = [self.card.classes.index(label) for label in self.verdict.labels]
        evidence = compute_evidence(self.predictions.maps[0], self.geometry)
        combined: Floats = evidence[indices or [self.verdict.top[:2][-1].index]].max(axis=0)
        return combined

    def encode_overlay(self, decoder: ImageDecoder) -> bytes | None:
        """Return a PNG of the evidence on the source image's roi, in its own aspect ratio."""
        if (evidence := self.compute_evidence()) is None:
            return None
        left, top, right, bottom = self.geometry.source_box
        extents = right - left, bottom - top
        scale = min(
            math.sqrt(_OVERLAY_PIXELS / math.prod(extents)), _MAX_OVERLAY_SIDE / max(extents)
        )
        width, height = (max(1, round(scale * extent)) for extent in extents)
        preprocessing = replace(
            self.card.preprocessing, width=width, height=height, channels=1, letterbox=False
        )
        overlay = blend_evidence(
            convert_to_image(decoder.decode_frame(preprocessing)),
            evidence,
            self.geometry.scale_content_box(evidence.shape),
            outline=bool(self.verdict.regions),
        )
        overlay.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return buffer.getvalue()
