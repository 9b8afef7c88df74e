"""The thumbnail matches of a data set as a graph: designs, dominant looks and verification."""

import io
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from functools import cached_property
from statistics import fmean, median, median_high

import numpy as np
from threadpoolctl import threadpool_limits

from evolens.core.decision import Floats
from evolens.core.decoding import ImageDecoder, Pixels, Preprocessing
from evolens.core.errors import EvolensError, ImageError
from evolens.data.cache import FrameCache
from evolens.data.grouping.links import Pair, label_components, link_equal_keys
from evolens.data.grouping.merging import is_dominant
from evolens.data.grouping.near_duplicates import MIN_IMAGE_COUNT, Match, find_matches
from evolens.data.grouping.poses import Pose
from evolens.data.grouping.verification import Verifier
from evolens.data.metadata import ImageMetadata, compute_digest

_VERSION = b"matches 3"  # part of the cache keys; increment it when a result can change
_VERIFICATION_SIDES = (32, 64, 128, 256)
_NEGATIVE_COUNT = 3
_MIN_DESIGN_SIZE = 16  # images; a smaller component says too little about its label agreement
_MIN_EXPECTED_DISAGREEMENTS = 4
_MAX_DESIGN_KAPPA = 0.5  # label agreement, from 0 at chance to 1 when perfect
_OUTLIER_ERROR_RATIO = 0.4  # a match within a design is kept below this multiple of the median
_MAX_COPY_COUNT = 20  # the nearest members of a dominant component may be copies


class MatchGraph:
    """The probable links between scanned files. All indices refer to `files`."""

    def __init__(
        self,
        files: Sequence[str],
        metadata: Sequence[ImageMetadata],
        labels: Sequence[str],
        cache: FrameCache,
    ) -> None:
        self._files, self._metadata, self._labels, self._cache = files, metadata, labels, cache
        self._aspect_ratios = [image.width / image.height for image in metadata]
        # One file for each thumbnail, in an order that does not depend on the file names.
        by_digest = {image.digest: index for index, image in enumerate(metadata)}
        self._distinct = [by_digest[digest] for digest in sorted(by_digest)]
        matches, self._descriptors = self._load_matches()
        self._components = label_components(len(files), (match[:2] for match in matches))
        matches = sorted(self._drop_designs(matches), key=lambda match: -match.score)
        equal = link_equal_keys(image.digest for image in metadata)
        self._matches = [Match(first, second, 1.0, Pose()) for first, second in equal] + matches
        self.links = [(match.first, match.second) for match in self._matches]  # best first

    @cached_property
    def dominant_components(self) -> dict[str, int]:
        """For each class whose images mostly match each other, their component."""
        class_sizes = Counter(self._labels[index] for index in self._distinct)
        sizes = Counter((self._labels[index], self._components[index]) for index in self._distinct)
        return {
            label: component
            for (label, component), size in sizes.items()
            if is_dominant(size, class_sizes[label])
        }

    def verify_links(self, sources: Collection[int], candidates: Collection[int]) -> list[Pair]:
        """Return verified links that connect `candidates`, directly or not, to `sources`."""
        if not (self._matches and sources and candidates):
            return []

        def compute() -> bytes:
            with threadpool_limits(1, "blas"):
                return np.array(self._search_verified(sources, candidates), np.int64).tobytes()

        samples = enumerate(zip(self._metadata, self._labels, strict=True))
        parts = (
            f"{image.digest} {label} {index in sources} {index in candidates}".encode()
            for index, (image, label) in samples
        )
        stored = self._cache.get_or_compute(compute_digest(_VERSION, *parts), compute)
        pairs = np.frombuffer(stored, np.int64).reshape(-1, 2).tolist()
        return [(first, second) for first, second in pairs]

    def _load_matches(self) -> tuple[list[Match], Floats]:
        """Return the matches between distinct thumbnails, and the descriptor of each of those."""

        def compute() -> bytes:
            matches, descriptors = find_matches(
                [self._cache.read_thumbnail(self._files[index]) for index in self._distinct],
                [self._aspect_ratios[index] for index in self._distinct],
            )
            table = np.array([(*match[:3], *match.pose) for match in matches])
            np.savez(buffer := io.BytesIO(), table=table, descriptors=np.float16(descriptors))
            return buffer.getvalue()

        digests = (self._metadata[index].digest.encode() for index in self._distinct)
        stored = self._cache.get_or_compute(compute_digest(_VERSION, *digests), compute)
        arrays, indices = np.load(io.BytesIO(stored)), self._distinct
        matches = [
            Match(indices[int(first)], indices[int(second)], score, Pose(int(turn), degrees))
            for first, second, score, turn, degrees in arrays["table"].tolist()
        ]
        return matches, arrays["descriptors"].astype(np.float32)

    def _drop_designs(self, matches: Sequence[Match]) -> list[Match]:
        """Drop the matches of components whose labels agree about as often as chance predicts."""
        labels, sizes = self._labels, Counter(self._components)
        class_sizes = Counter(labels)
        by_component = defaultdict(list)
        for match in matches:
            by_component[self._components[match.first]].append(match)
        kept = []
        for component, members in by_component.items():
            chance = fmean(class_sizes[labels[match.first]] for match in members) / len(labels)
            expected = (1 - chance) * len(members)
            actual = sum(labels[match.first] != labels[match.second] for match in members)
            if (
                sizes[component] >= _MIN_DESIGN_SIZE
                and expected >= _MIN_EXPECTED_DISAGREEMENTS
                and 1 - actual / expected < _MAX_DESIGN_KAPPA
            ):
                max_error = _OUTLIER_ERROR_RATIO * median(1 - match.score for match in members)
                kept += [match for match in members if 1 - match.score < max_error]
            else:
                kept += members
        return kept

    def _search_verified(self, sources: Collection[int], candidates: Collection[int]) -> list[Pair]:
        """Search breadth-first, so that only links which can remove an image are verified."""
        adjacent = defaultdict(list)
        for match in self._matches:
            if self._labels[match.first] == self._labels[match.second]:
                adjacent[match.first].append((match.second, match))
                adjacent[match.second].append((match.first, match))
        reached, pairs = set(sources), []
        # One component at a time, so that the verifier's cache of decoded images is hit.
        for source in sorted(adjacent.keys() & reached, key=self._components.__getitem__):
            queue = deque([source])
            while queue:
                index = queue.popleft()
                for other, match in adjacent[index]:
                    if other in candidates and other not in reached and self._verify_match(match):
                        reached.add(other)
                        queue.append(other)
                        pairs.append((index, other))
        return pairs

    def _verify_match(self, match: Match) -> bool:
        if self._metadata[match.first].digest == self._metadata[match.second].digest:
            return True  # equal thumbnails include equal sensor noise
        return len(self._distinct) >= MIN_IMAGE_COUNT and self._verifier.verify_match(match)

    @cached_property
    def _verifier(self) -> Verifier:
        longer_side = median_high(max(image.width, image.height) for image in self._metadata)
        side = min(_VERIFICATION_SIDES, key=lambda side: abs(side / longer_side - 1.1))
        preprocessing = Preprocessing(side, side, bit_depth=self._cache.bit_depth)

        def read_image(index: int) -> Pixels:
            try:
                return ImageDecoder(self._files[index]).decode_frame(preprocessing)[..., 0]
            except ImageError as error:
                message = f"{self._files[index]} changed after it was scanned ({error}): run again"
                raise EvolensError(message) from None

        return Verifier(read_image, self._find_negatives, side, self._aspect_ratios)

    def _find_negatives(self, index: int) -> list[int]:
        """Return the closest look-alikes of image `index` that presumably show other parts."""
        similarities = self._descriptors @ self._descriptors[self._distinct.index(index)]
        ranked = (self._distinct[position] for position in np.argsort(-similarities, kind="stable"))
        component, label = self._components[index], self._labels[index]
        # A component that spans its class holds many parts, so its distant members are negatives.
        skip_count = len(self._distinct) - _NEGATIVE_COUNT
        if self.dominant_components.get(label) == component:
            skip_count = min(_MAX_COPY_COUNT, self._components.count(component) // 2)
        negatives: list[int] = []
        for other in ranked:
            if skip_count and (self._components[other], self._labels[other]) == (component, label):
                skip_count -= 1
            elif len(negatives) < _NEGATIVE_COUNT:
                negatives.append(other)
            else:
                break
        return negatives
