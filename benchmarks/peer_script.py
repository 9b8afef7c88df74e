"""The peer of `evolens inspect`: the short script that an engineer would write instead."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import onnxruntime


def create_script(model, preprocessing, thread_count):
    """Return a function from paths to class indices. `model` is a serialized ONNX model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    flag = cv2.IMREAD_GRAYSCALE if preprocessing.channels == 1 else cv2.IMREAD_COLOR_RGB
    size = preprocessing.width, preprocessing.height

    def classify(path):
        frame = cv2.resize(cv2.imread(str(path), flag), size, interpolation=cv2.INTER_AREA)
        return session.run(["logits"], {"frames": frame.reshape(1, *size[::-1], -1)})[0].argmax()

    return map_in_pool(classify, thread_count)


def map_in_pool(function, thread_count):
    """Return a function that maps `function` over paths on `thread_count` threads."""

    def map_paths(paths):
        with ThreadPoolExecutor(thread_count) as pool:
            return list(pool.map(function, paths))

    return map_paths
