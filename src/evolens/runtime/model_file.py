"""An exported ONNX file: its card, its digest, and its network on ONNX Runtime."""

import hashlib
import threading
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnxruntime

from evolens.core.card import CARD_KEY, Card
from evolens.core.decision import Predictions
from evolens.core.decoding import Pixels
from evolens.core.errors import EvolensError
from evolens.core.onnx_session import create_session
from evolens.runtime.verdicts import create_verdicts

_EXPECTED_INPUT = ("frames", "tensor(uint8)")
_MAX_BYTES = 2**31  # protobuf's limit
_DIGEST_LENGTH = 12


class ModelFile:
    """A model held in memory, so that replacing its file does not affect a running job."""

    def __init__(self, path: Path, thread_count: int) -> None:
        self.path = path.absolute()
        self._sessions: dict[int, onnxruntime.InferenceSession] = {}  # by thread count
        self._sessions_lock = threading.Lock()
        if not path.is_file():
            cause = "is a directory" if path.is_dir() else "does not exist"
            raise EvolensError(f"the model {path} {cause}: name a file from `evolens export RUN`")
        if path.stat().st_size >= _MAX_BYTES:
            raise self._create_error("it is too large for an ONNX file")
        self._data = path.read_bytes()
        self.digest = hashlib.sha256(self._data).hexdigest()[:_DIGEST_LENGTH]

        session = self._get_session(thread_count)
        card_json = session.get_modelmeta().custom_metadata_map.get(CARD_KEY)
        if card_json is None:
            raise self._create_error("it is an ONNX file without classes and preprocessing")
        try:
            self.card = Card.from_json(card_json)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._create_error(f"its metadata is damaged ({error!r})") from error
        shapes = {output.name: output.shape for output in session.get_outputs()}
        self.has_maps = "maps" in shapes
        self._output_names = ["logits", "embedding", *["maps"] * self.has_maps]
        class_count = len(self.card.classes)
        if (
            [(node.name, node.type) for node in session.get_inputs()] != [_EXPECTED_INPUT]
            or not shapes.keys() >= set(self._output_names)
            or any(isinstance(size, int) and size != class_count for size in shapes["logits"][1:])
        ):
            raise self._create_error("its network does not match its metadata")

    def run(self, frames: Pixels, thread_count: int) -> Predictions:
        """Run the network on `frames`, shape `(batch, height, width, channels)`. Thread-safe."""
        feed = {"frames": np.ascontiguousarray(frames)}
        return Predictions(*self._get_session(thread_count).run(self._output_names, feed))

    def warm_up(self, thread_counts: Iterable[int]) -> None:
        """Classify a grey frame on each of `thread_counts`. Raises `EvolensError` if that fails."""
        preprocessing = self.card.preprocessing
        shape = 1, preprocessing.height, preprocessing.width, preprocessing.channels
        for thread_count in thread_counts:
            try:
                predictions = self.run(np.full(shape, 128, np.uint8), thread_count)
                create_verdicts(self.card, predictions)
            except Exception as error:  # ONNX Runtime's exceptions have no common base class
                detail = " ".join(str(error).rpartition(" : ")[2].split())
                raise self._create_error(
                    f"it fails on a frame of {shape[1:]} ({detail})"
                ) from error
            if not np.isfinite(predictions.logits).all():
                raise self._create_error("its logits for a grey frame are not finite")

    def _get_session(self, thread_count: int) -> onnxruntime.InferenceSession:
        with self._sessions_lock:
            if thread_count not in self._sessions:
                try:
                    self._sessions[thread_count] = create_session(self._data, thread_count)
                except Exception as error:  # ONNX Runtime's exceptions have no common base class
                    detail = str(error).strip().rpartition(" : ")[2]
                    cause = f"it is damaged, too new, or not ONNX ({detail})"
                    raise self._create_error(cause) from error
            return self._sessions[thread_count]

    def _create_error(self, cause: str) -> EvolensError:
        return EvolensError(
            f"{self.path} is not an Evolens model: {cause}. `evolens export RUN` writes one."
        )


def compute_model_digest(path: Path) -> str:
    """Return the start of the file's SHA-256, which names the model in each verdict."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
