import gzip
import struct

import numpy as np
import pytest

from evolens.core.errors import EvolensError
from evolens.data.layouts.idx import read_idx
from evolens.data.layouts.reader import read_layout

IMAGES = np.arange(2 * 3 * 4, dtype=np.uint8).reshape(2, 3, 4)


def write_idx(directory, prefix, images):
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in (("images-idx3", images), ("labels-idx1", np.uint8([0, 1]))):
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        path = directory / f"{prefix}train-{name}-ubyte.gz"
        path.write_bytes(gzip.compress(header + array.tobytes()))
    return path


def test_only_emnist_is_transposed(tmp_path):
    write_idx(tmp_path / "emnist", "emnist-digits-", IMAGES.swapaxes(1, 2))
    write_idx(tmp_path / "mnist", "", IMAGES)
    for name in ("emnist", "mnist"):
        assert np.array_equal(read_idx(tmp_path / name).get_image("train#1")[..., 0], IMAGES[1])


def test_a_file_selects_one_of_several_datasets(tmp_path):
    write_idx(tmp_path, "a-", IMAGES)
    path = write_idx(tmp_path, "b-", IMAGES + 1)
    with pytest.raises(EvolensError, match=r"--data\.root \S+a-train-images"):
        read_idx(tmp_path)
    assert np.array_equal(read_idx(path).parts["train"][..., 0], IMAGES + 1)


def test_nested_idx_files_are_pointed_out(tmp_path):
    write_idx(tmp_path / "MNIST/raw", "", IMAGES)
    with pytest.raises(EvolensError, match=r"--data\.root \S+MNIST/raw"):
        read_layout(tmp_path)
