"""The runtime against a short OpenCV script, decoding alone, and the classic eager pipeline.

python -m benchmarks.inspection runs/tabs/model.onnx [--short]

Throughput is from file to verdict on all cores, with every model loaded and warm. The script
(peer_script.py) runs a float32 B3 of the model's input size, and the model's own file. The classic
pipeline is PIL, torchvision transforms and eager B3 at 512 px.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from efficientnet_pytorch import EfficientNet
from PIL import Image
from torchvision import transforms

from benchmarks.common import get_tab_frames, print_table
from benchmarks.peer_script import create_script, map_in_pool
from evolens import Inspector
from evolens.core.decoding import read_frame
from evolens.core.file_discovery import find_images
from evolens.nets.backbones.factory import create_backbone
from evolens.nets.base import Normalize, get_input_shape
from evolens.nets.classifier import BackboneNet
from evolens.nets.export import to_onnx
from evolens.nets.head import PlainHead
from evolens.runtime.inspector import count_usable_cores

SUFFIX_BY_ENCODING = {
    "grey PNG": ".png",
    "grey BMP": ".bmp",
    "grey JPEG": ".jpg",
    "RGB PNG": ".png",
}
SHORT_ENCODINGS = ("grey PNG", "grey BMP")


def create_classic_pipeline():
    """Return a function from paths to their top three classes, as in the classic project."""
    torch.set_num_threads(count_usable_cores())
    net = EfficientNet.from_name(
        "efficientnet-b3", num_classes=9, image_size=512, batch_norm_momentum=0.0
    )
    with torch.no_grad():
        net(torch.randn(2, 3, 128, 128))  # real statistics, or denormal numbers would slow it
    net.eval()
    transform = transforms.Compose(
        [transforms.Resize((512, 512)), transforms.ToTensor(), transforms.Normalize(0.2117, 0.2194)]
    )

    @torch.inference_mode()
    def classify(paths):
        inputs = (transform(Image.open(path).convert("RGB"))[None] for path in paths)
        return [net(tensor).softmax(1).topk(3) for tensor in inputs]

    return classify


def export_b3(card):
    """Return a whole float32 B3 for the input of `card`, with the optimizations of our export."""
    stages, neck, neck_channels = create_backbone("b3", None, card.preprocessing)
    head = PlainHead(neck, neck_channels, len(card.classes), dropout=0.0)
    net = BackboneNet(Normalize(0.45, 0.225), stages, head, [len(stages)])
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # real statistics, or denormal numbers would slow it
    shape = get_input_shape(card)
    with torch.no_grad():
        net(255 * torch.rand(2, shape.channels, shape.height, shape.width))
    return to_onnx(net.eval(), shape)


def create_contenders(model):
    """Return, by column name, a function that processes a list of paths."""
    inspector = Inspector(model, low_latency=False)
    preprocessing, thread_count = inspector.card.preprocessing, inspector.threads
    cv2.setNumThreads(1)  # the pool uses every core

    def decode_with_opencv(path):
        return cv2.imread(str(path), cv2.IMREAD_UNCHANGED).shape

    return {
        "inspect": inspector,
        "script, B3": create_script(export_b3(inspector.card), preprocessing, thread_count),
        "script, this model": create_script(model.read_bytes(), preprocessing, thread_count),
        "OpenCV decoding only": map_in_pool(decode_with_opencv, thread_count),
        "our decoding and resizing only": map_in_pool(
            lambda path: read_frame(path, preprocessing), thread_count
        ),
    }


def convert_frames(paths, encoding, directory):
    """Write the frames at `paths` to `directory` in `encoding`, and return their paths."""
    if encoding == "grey PNG":
        return paths
    copies = [directory / f"{index}{SUFFIX_BY_ENCODING[encoding]}" for index in range(len(paths))]
    for path, copy in zip(paths, copies, strict=True):
        pixels = np.asarray(Image.open(path))
        if encoding == "RGB PNG":  # shifted, so that every channel has its own noise
            pixels = np.stack([np.roll(pixels, shift, 1) for shift in (-1, 0, 1)], axis=2)
        Image.fromarray(pixels).save(copy, quality=95, compress_level=1)
    return copies


def measure_seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def describe_model(model):
    preprocessing = Inspector(model, threads=1).card.preprocessing
    return f"{model.parent.name}/{model.name}, {preprocessing.width} px"


def measure_rates(contenders, paths, round_count, clock):
    """Return each contender's median frames a second. They alternate, to share any other load."""
    durations = {name: [] for name in contenders}
    for _, (name, process) in itertools.product(range(round_count), contenders.items()):
        start = clock()
        process(paths)
        durations[name].append(clock() - start)
    return {name: len(paths) / np.median(values) for name, values in durations.items()}


def measure_throughput(models, paths, encodings, round_count, clock, with_classic):
    for model_name, model in models.items():
        contenders = create_contenders(model)
        if with_classic:
            contenders["classic"] = create_classic_pipeline()
        for process in contenders.values():
            process(paths[:2])
        for encoding in encodings:
            with tempfile.TemporaryDirectory() as directory:
                files = convert_frames(paths, encoding, Path(directory))
                rates = measure_rates(contenders, files, round_count, clock)
                megabytes = np.mean([file.stat().st_size for file in files]) / 1e6
            own_rate = rates.pop("inspect")
            yield {
                "model": model_name,
                "frames": f"{encoding}, {megabytes:.1f} MB",
                "inspect": f"{own_rate:.1f}",
                **{name: f"{rate:.1f} ({own_rate / rate:.2f}x)" for name, rate in rates.items()},
            }


def measure_latency(models, paths, run_count, start_count):
    for name, model in models.items():
        for threads in (1, 2):
            command = [sys.executable, "-m", "evolens", "inspect", model, paths[0]]
            command += ["--threads", str(threads)]
            cold = [
                measure_seconds(subprocess.run, command, check=True, capture_output=True)
                for _ in range(start_count)
            ]
            inspector = Inspector(model, threads)
            inspector.warm_up()
            frames = itertools.islice(itertools.cycle(paths), run_count)
            warm = [1000 * measure_seconds(inspector, path) for path in frames]
            yield {
                "one grey PNG": name,
                "threads": threads,
                f"new process, s (median of {start_count})": np.median(cold),
                "warm p50, ms": np.percentile(warm, 50),
                f"warm p99, ms (of {run_count})": np.percentile(warm, 99),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--small", action="store_true", help="a smoke run")
    parser.add_argument(
        "--short", action="store_true", help="grey PNG and BMP; no classic pipeline, no latency"
    )
    parser.add_argument(
        "--cpu_time", action="store_true", help="frames a CPU second, for a busy machine"
    )
    args = parser.parse_args()
    frame_count, round_count = (2, 1) if args.small else (20, 3)
    paths = list(find_images(get_tab_frames(frame_count)))
    models = {describe_model(model): model for model in args.models}
    encodings = SHORT_ENCODINGS if args.short else SUFFIX_BY_ENCODING
    clock = time.process_time if args.cpu_time else time.perf_counter
    print(f"{frame_count} synthetic frames of 3000 x 3000 pixels, {count_usable_cores()} cores")
    print(f"Frames a {'CPU ' * args.cpu_time}second; in brackets, inspect's rate over the column's")
    rows = measure_throughput(models, paths, encodings, round_count, clock, not args.short)
    print_table(list(rows))
    if not args.short:
        run_count, start_count = (3, 1) if args.small else (100, 3)
        print_table(list(measure_latency(models, paths, run_count, start_count)))


if __name__ == "__main__":
    main()
