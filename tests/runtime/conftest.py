import io
import re
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from evolens.core.card import CARD_KEY, Card
from evolens.core.decoding import Preprocessing

CARD = Card(
    classes=("dark", "good", "bright"),
    names=("过暗 too dark", "正常 normal", "<b>bright</b>"),
    normal="good",
    preprocessing=Preprocessing(16, 16),
)


def _write_model(path, card=CARD, metadata=None, maps=True, side=16, slope=-0.05):
    """Write a network that predicts the nearest grey level of 30, 120 and 210."""
    levels = numpy_helper.from_array(np.float32([30, 120, 210]).reshape(1, 3, 1, 1), "levels")
    scale = numpy_helper.from_array(np.float32(slope), "scale")
    node = helper.make_node
    nodes = [
        node("Cast", ["frames"], ["floats"], to=TensorProto.FLOAT),
        node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
        node("Sub", ["planes", "levels"], ["offsets"]),
        node("Abs", ["offsets"], ["distances"]),
        node("Mul", ["distances", "scale"], ["maps"]),
        node("ReduceMean", ["maps"], ["logits"], axes=[2, 3], keepdims=0),
        node("ReduceMean", ["planes"], ["embedding"], axes=[2, 3], keepdims=0),
    ]
    shapes = {"logits": [3], "embedding": [1], **({"maps": [3, side, side]} if maps else {})}
    value = helper.make_tensor_value_info
    inputs = [value("frames", TensorProto.UINT8, ["n", side, side, 1])]
    outputs = [value(name, TensorProto.FLOAT, ["n", *shape]) for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "levels", inputs, outputs, [levels, scale])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {CARD_KEY: card.to_json()} if metadata is None else metadata)
    onnx.save(model, path)
    return str(path)


@pytest.fixture(scope="session")
def write_model():
    return _write_model


@pytest.fixture(scope="session")
def grey_card():
    return CARD


@pytest.fixture(scope="session")
def grey_model(tmp_path_factory):
    return _write_model(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="session")
def encoded():
    """Return a function that encodes a slightly noisy frame of one grey level."""

    def encode(grey, format_name="PNG", side=96):
        pixels = grey + np.random.default_rng(grey).integers(0, 4, (side, side), np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, format_name)
        return buffer.getvalue()

    return encode


@pytest.fixture(scope="session")
def serving():
    """Run `evolens serve` on a free loopback port; yields its URL and its process."""

    @contextmanager
    def serve(*args):
        command = [sys.executable, "-m", "evolens", "serve", *args, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
            try:
                line = process.stderr.readline()
                assert "Serving" in line, line
                yield re.search(r"http://\S+", line)[0], process
            finally:
                process.terminate()

    return serve
