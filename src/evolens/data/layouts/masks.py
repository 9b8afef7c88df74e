"""Segmentation masks among a data set's files. Both a file's name and its pixels must agree."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from evolens.core.errors import EvolensError
from evolens.data.class_names import split_words
from evolens.data.split_names import find_split_word

type _MaskPredicate = Callable[[str], bool]  # takes a path

_MASK_WORD = r"masks?|gt|ground[ _-]?truths?|labels?|seg|segmentations?|anno|annotations?"
_MASK_AFFIX = re.compile(rf"[ _.-]?(?<![a-z])({_MASK_WORD})(?![a-z])", re.I)
_IMAGE_AFFIX = re.compile(r"[ _.-]?(?<![a-z])(image|img)(?![a-z])", re.I)
_GROUND_TRUTH_NAME = re.compile(r"gt|ground_?truths?")
_MASK_DIRECTORY_NAME = re.compile(r"masks|labels|segmentations?|annotations?")
_SAMPLE_SIZE = 8
_MAX_LEVEL_COUNT, _MIN_LEVEL_FRACTION = 4, 0.9  # a mask's commonest values cover most of its area


def find_masks(root: Path, paths: Sequence[str]) -> dict[str, str]:
    """Map each mask among `paths`, which are relative to `root`, to its image's path or to ""."""

    @cache
    def has_mask_pixels(path: str) -> bool:
        try:
            pixels = _read_mask(root / path)
        except EvolensError:
            return False
        stride = max(1, min(pixels.shape) // 128)
        counts = np.unique_counts(pixels[::stride, ::stride]).counts
        return bool(np.sort(counts)[-_MAX_LEVEL_COUNT:].sum() >= _MIN_LEVEL_FRACTION * counts.sum())

    masks = _find_mask_directories(paths, has_mask_pixels)
    paths_by_directory = defaultdict(list)
    for path in paths:
        if path not in masks:
            paths_by_directory[path.rpartition("/")[0]].append(path)
    for directory_paths in paths_by_directory.values():
        masks |= _find_affixed_masks(directory_paths, has_mask_pixels)
        masks |= _find_namesake_masks(directory_paths, has_mask_pixels)
    return masks


def read_mask_labels(root: Path, masks: Mapping[str, str]) -> dict[str, str]:
    """Label each image in the values of `masks`: "faulty" if a mask has a nonzero pixel."""
    labels: dict[str, str] = {}
    for mask_path, image_path in masks.items():
        if image_path and labels.get(image_path) != "faulty":
            labels[image_path] = "faulty" if _read_mask(root / mask_path).any() else "good"
    return labels


def _read_mask(path: Path) -> np.ndarray:
    """Return the values of a mask, shape `(height, width)`."""
    try:
        with Image.open(path) as image:
            return np.asarray(image if len(image.getbands()) == 1 else image.convert("L"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise EvolensError(f"cannot read the mask {path} ({error}): replace it") from None


def _sample_evenly(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: -(-len(paths) // _SAMPLE_SIZE) or 1]


def _get_stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


def _get_pairing_key(path: str) -> str:
    """Return what an image's name has in common with its mask's name."""
    return _IMAGE_AFFIX.sub("", _MASK_AFFIX.sub("", _get_stem(path))).strip(" _.-")


def _find_mask_directories(paths: Sequence[str], has_mask_pixels: _MaskPredicate) -> dict[str, str]:
    prefixes = set()
    for directory in {path.rpartition("/")[0] for path in paths}:
        names = directory.split("/")
        for depth, name in enumerate(names, 1):
            if _MASK_AFFIX.search(" ".join(split_words(name))):
                prefixes.add("/".join(names[:depth]) + "/")
    if not prefixes:
        return {}
    # Directories of one name are decided together: there may be one for each part.
    prefixes_by_name = defaultdict(list)
    for prefix in sorted(prefixes):
        prefixes_by_name[prefix.split("/")[-2]].append(prefix)

    def is_mostly_masks(candidates: Sequence[str]) -> bool:
        sample = _sample_evenly(candidates)
        return sum(map(has_mask_pixels, sample)) > 0.7 * len(sample)

    masks: dict[str, str] = {}
    for name in prefixes_by_name:
        inner_paths: list[str] = []
        outer_paths: list[str] = []
        for path in paths:
            if path not in masks:
                (inner_paths if f"/{name}/" in f"/{path}" else outer_paths).append(path)
        if not outer_paths or not is_mostly_masks(inner_paths):
            continue
        pairs = _pair_across_directories(inner_paths, outer_paths)
        image_paths = [path for path in pairs.values() if path]
        is_paired = 2 * len(image_paths) > len(pairs)
        # A class may be called solder_mask, and a whole set may consist of binary images.
        qualifier = find_split_word(name)[1]
        if _GROUND_TRUTH_NAME.fullmatch(qualifier):
            is_mask_directory = True
        elif _MASK_DIRECTORY_NAME.fullmatch(qualifier):
            is_mask_directory = is_paired or not is_mostly_masks(outer_paths)
        else:
            is_mask_directory = is_paired and not is_mostly_masks(image_paths)
        if is_mask_directory:
            masks |= pairs
    return masks


def _pair_across_directories(mask_paths: Sequence[str], paths: Sequence[str]) -> dict[str, str]:
    """Map each mask to the image of its name with which it shares the most directory names."""
    paths_by_key = defaultdict(list)
    for path in paths:
        paths_by_key[_get_pairing_key(path)].append(path)
    pairs = {}
    for mask_path in mask_paths:
        names = set(mask_path.split("/"))
        pairs[mask_path] = max(
            paths_by_key[_get_pairing_key(mask_path)],
            key=lambda path: len(names.intersection(path.split("/")[:-1])),
            default="",
        )
    return pairs


def _find_affixed_masks(paths: Sequence[str], has_mask_pixels: _MaskPredicate) -> dict[str, str]:
    """Find the masks in one directory that are named as `X_mask.png` next to `X.png`."""
    stems = [_get_stem(path) for path in paths]
    if not re.search(_MASK_WORD, "/".join(stems).lower()):  # faster than a search in each stem
        return {}
    paths_by_affix, images = defaultdict(list), {}
    for path, stem in zip(paths, stems, strict=True):
        if match := _MASK_AFFIX.search(stem):
            paths_by_affix[match[1].casefold()].append(path)
        else:
            images[_get_pairing_key(path)] = path
    masks: dict[str, str] = {}
    for candidates in paths_by_affix.values():
        pairs = {path: images.get(_get_pairing_key(path), "") for path in candidates}
        if 2 * sum(map(bool, pairs.values())) > len(pairs):
            masks |= _filter_pairs(pairs, lambda path, _: has_mask_pixels(path))
    return masks


def _find_namesake_masks(paths: Sequence[str], has_mask_pixels: _MaskPredicate) -> dict[str, str]:
    """Find the masks in one directory that are named as `X.png` next to `X.jpg`."""
    paths_by_stem = defaultdict(list)
    for path in paths:
        paths_by_stem[path.rpartition(".")[0]].append(path)
    pairs_by_extension: dict[str, dict[str, str]] = defaultdict(dict)
    for stem, namesakes in paths_by_stem.items():
        for index, path in enumerate(namesakes if len(namesakes) > 1 else ()):
            pairs_by_extension[path.removeprefix(stem).lower()][path] = namesakes[index - 1]
    masks: dict[str, str] = {}
    for extension, pairs in pairs_by_extension.items():
        if extension not in (".jpg", ".jpeg"):
            masks |= _filter_pairs(
                pairs, lambda path, image: has_mask_pixels(path) and not has_mask_pixels(image)
            )
    return masks


def _filter_pairs(pairs: dict[str, str], is_mask: Callable[[str, str], bool]) -> dict[str, str]:
    """Return the pairs that satisfy `is_mask`. A unanimous sample decides for all of them."""
    verdicts = {is_mask(path, pairs[path]) for path in _sample_evenly(list(pairs))}
    if len(verdicts) == 1:
        return pairs if verdicts.pop() else {}
    return {path: image_path for path, image_path in pairs.items() if is_mask(path, image_path)}
