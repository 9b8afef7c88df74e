"""The card: all that a model needs besides its weights, in each checkpoint and model file."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from evolens.core.camera import Camera, SourceImage
from evolens.core.decision import Decisions, Predictions, Rule
from evolens.core.decoding import ImageDecoder, Pixels, Preprocessing, Source
from evolens.core.drift import DriftReference
from evolens.core.errors import EvolensError

# Increment it with each released field: older releases fail on unknown keys unless it is higher.
FORMAT = 2
CARD_KEY = "evolens"  # in a checkpoint, and in an ONNX file's metadata
ANOMALY_CLASS = "anomaly"  # the only fault class of an anomaly model

# One class a frame; any number of faults a frame; or training on the normal class alone.
Task = Literal["multiclass", "multilabel", "anomaly"]


@dataclass(frozen=True)
class Card:
    """Classes, preprocessing and decision rule. The fields are JSON keys."""

    classes: tuple[str, ...]  # labels, in the order of the logits
    names: tuple[str, ...]  # display names, one per class
    normal: str | None
    preprocessing: Preprocessing
    origin: str = ""  # a description of the training data, without a path
    parameters: int = 0
    rule: Rule = field(default_factory=Rule)
    # Thumbnail digests of the training and validation images, which later tests exclude.
    seen: tuple[str, ...] = field(default=(), repr=False)
    # Similarity hashes of the same images, one base64 string per group (data/signatures.py).
    signatures: tuple[str, ...] = field(default=(), repr=False)
    camera: Camera | None = None  # None in format 1
    task: Task = "multiclass"
    harmless_changes: tuple[str, ...] = ()  # names in data/perturbations.py; empty in format 1
    drift: DriftReference | None = field(default=None, repr=False)  # None in format 1

    @property
    def normal_index(self) -> int | None:
        """The index of the normal class's logit."""
        return None if self.normal is None else self.classes.index(self.normal)

    def decide(self, predictions: Predictions) -> Decisions:
        """Apply the stored rule."""
        return self.rule.decide(predictions, self.normal_index, self.task == "multilabel")

    def check_source(self, image: SourceImage) -> None:
        """Raise `CameraMismatchError` if the decoded `image` does not match the training camera."""
        if self.camera:
            self.camera.check(image, self.preprocessing)

    def read_frame(self, source: Source | ImageDecoder) -> Pixels:
        """Decode `source` as the network's input, after checking it against the camera."""
        decoder = source if isinstance(source, ImageDecoder) else ImageDecoder(source)
        if self.camera:
            self.camera.check_size(decoder, self.preprocessing)
        frame = decoder.decode_frame(self.preprocessing)
        self.check_source(decoder)
        return frame

    def to_json(self) -> str:
        """Serialize the card."""
        return json.dumps({"format": FORMAT, **asdict(self)}, ensure_ascii=False)

    @staticmethod
    def from_json(text: str) -> Card:
        """Deserialize a card of this format or an older one."""
        fields = json.loads(text)
        if (version := fields.pop("format")) > FORMAT:
            raise EvolensError(
                f"this model has format {version}, and this Evolens reads up to {FORMAT}: "
                "upgrade Evolens"
            )
        fields["preprocessing"] = Preprocessing(**_convert_lists(fields["preprocessing"]))
        fields["rule"] = Rule.from_dict(fields["rule"])
        if fields.get("camera"):
            fields["camera"] = Camera(**_convert_lists(fields["camera"]))
        if fields.get("drift"):
            fields["drift"] = DriftReference.from_dict(fields["drift"])
        return Card(**_convert_lists(fields))


def _convert_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}
