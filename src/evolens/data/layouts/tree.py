"""Labels and splits from the names of the directories that contain the images."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from evolens.core.console import quote_argument
from evolens.core.errors import EvolensError
from evolens.data.class_names import find_normal_classes, match_class, normalize_label
from evolens.data.manifest import SPLITS, Row
from evolens.data.split_names import find_split_word, parse_split_name

type Tree = dict[str, Tree]  # the subdirectories that contain images, at any depth
type Components = tuple[str, ...]
type Assignments = dict[Components, tuple[str, str]]  # the label and the split of a directory

_CONTAINER_NAME = re.compile(
    r"((all|raw|jpe?g|png)[ _-]?)?(images?|imgs?|photos|pictures|data|dataset|图片|图像)", re.I
)
_BATCH_NAME = re.compile(
    r"((images?|imgs?|data)[ _-]?)?(batch|day|lot|fold|run|session|cam|camera|shift|part|group)?"
    r"(?<=[a-z_ -])[ _-]?\d+|\d{4}[-_.]\d\d[-_.]\d\d",
    re.I,
)
_UNLABELLED_NAME = re.compile(r"un(labell?ed|sorted|classified)", re.I)


def is_container_name(name: str) -> bool:
    """Return whether a directory name describes storage, as `images` or `batch2`, not a class."""
    return bool(_CONTAINER_NAME.fullmatch(name) or _BATCH_NAME.fullmatch(name))


def has_class_name(names: Collection[str], classes: Collection[str]) -> bool:
    """Return whether one of `names` is a usual name for good parts, or is in `classes`."""
    return bool(find_normal_classes(names)) or any(match_class(name, classes) for name in names)


def read_tree(root: Path, paths: Sequence[str], classes: Collection[str]) -> tuple[list[Row], str]:
    """Return a row for each of `paths`, and the path of the wrapper directories around the set.

    Args:
        root: The directory that `paths` are relative to.
        paths: Image paths, with forward slashes. One outside any class gets the label "".
        classes: A model's classes. A directory with such a name is always a class.
    """
    directories = {path.rpartition("/")[0] for path in paths}
    tree: Tree = {}
    for directory in sorted(directories):
        node = tree
        for name in filter(None, directory.split("/")):
            node = node.setdefault(name, {})
    wrapper, tree = _skip_wrappers(tree, classes, stops_at_split=True)
    base = root.joinpath(*wrapper)
    if split_directories := _find_split_directories(tree, classes):
        assignments = _assign_splits(base, tree, split_directories, classes)
    else:
        assignments = _assign_classes(base, tree, classes)

    def get_assignment(directory: str) -> tuple[str, str]:
        components = tuple(directory.split("/"))[len(wrapper) :]
        prefixes = (components[:length] for length in range(len(components), 0, -1))
        return next((assignments[prefix] for prefix in prefixes if prefix in assignments), ("", ""))

    directory_assignments = {directory: get_assignment(directory) for directory in directories}
    rows = []
    for path in paths:
        label, split = directory_assignments[path.rpartition("/")[0]]
        rows.append(Row(path, label, split=split))
    return rows, "/".join(wrapper)


def _skip_wrappers(
    tree: Tree, classes: Collection[str], stops_at_split: bool = False
) -> tuple[Components, Tree]:
    """Descend through lone directories that are not classes, as unpacking an archive leaves."""
    if len(tree) != 1:
        return (), tree
    ((name, subtree),) = tree.items()
    if has_class_name([name], classes) or (stops_at_split and parse_split_name(name)):
        return (), tree
    components, inner_tree = _skip_wrappers(subtree, classes, stops_at_split)
    is_wrapper = (
        len(inner_tree) > 1
        or any(map(parse_split_name, inner_tree))
        or has_class_name(inner_tree, classes)
        or _CONTAINER_NAME.fullmatch(name)
        or parse_split_name(name)
    )
    return ((name, *components), inner_tree) if is_wrapper else ((), tree)


def _has_subclasses(tree: Tree, name: str) -> bool:
    """Return whether directory `name` has subdirectories other than wrappers and its double."""
    subtree = tree[name]
    return bool(_skip_wrappers(subtree[name] if list(subtree) == [name] else subtree, ())[1])


def _find_split_directories(tree: Tree, classes: Collection[str]) -> dict[str, tuple[str, str]]:
    """Return the label and the split of each split directory, or nothing if these are classes.

    The label is "" unless the name has both, as `train_good` next to `test_good` and `train_bad`.
    """
    words = {name: find_split_word(name) for name in tree}
    words = {name: (split, other) for name, (split, other) in words.items() if split}
    if "invalid" in map(str.casefold, tree):
        words = {name: value for name, value in words.items() if name.casefold() != "valid"}
    directories = {name: ("", split) for name, (split, other) in words.items() if not other}
    exact_splits = {split for _, split in directories.values()}

    # A name with further words, as seg_train or bullet_train, needs evidence from its siblings.
    qualified = {name: value for name, value in words.items() if name not in directories}
    qualifiers = {other for _, other in qualified.values()}
    has_counterpart = len(qualifiers) < len(set(qualified.values()))
    if len({split for split, _ in words.values()}) > 1:
        for name, (split, _) in qualified.items():
            if _has_subclasses(tree, name):
                if split not in exact_splits:
                    directories[name] = ("", split)
            elif has_counterpart:
                directories[name] = (_remove_split_word(name) if len(qualifiers) > 1 else "", split)

    is_split_level = (
        len({split for _, split in directories.values()}) > 1
        or any(_has_subclasses(tree, name) for name in directories)
        or (len(directories) == len(tree) and not has_class_name(tree, classes))
    )
    return directories if is_split_level else {}


def _remove_split_word(name: str) -> str:
    words = re.split(r"[ _-]+", normalize_label(name))
    return "_".join(word for word in words if not parse_split_name(word))


def _assign_splits(
    base: Path, tree: Tree, directories: dict[str, tuple[str, str]], classes: Collection[str]
) -> Assignments:
    """Return the label and the split of each directory of a tree that starts with splits."""
    if len(directories) < len(tree) and all(split != "train" for _, split in directories.values()):
        raise EvolensError(
            f"{base} holds {min(directories)}/ next to class directories: move those into train/"
        )
    assignments: Assignments = {(name,): assignment for name, assignment in directories.items()}
    training_classes: set[str] = set()
    for name, (_, split) in sorted(directories.items(), key=lambda item: SPLITS.index(item[1][1])):
        known_classes = {*classes, *training_classes}
        components: Components = (name, name) if list(tree[name]) == [name] else (name,)
        wrapper, subtree = _skip_wrappers(
            tree[name].get(name, {}) if components[1:] else tree[name], known_classes
        )
        components += wrapper
        # Loaders that require a class directory lead to test/unknown/ and the like.
        is_placeholder = len(subtree) == 1 and not has_class_name(subtree, known_classes)
        if split != "train" and is_placeholder and len(training_classes) > 1:
            continue
        class_directories = _assign_classes(base.joinpath(*components), subtree, known_classes)
        for inner_components, (label, _) in class_directories.items():
            assignments[components + inner_components] = (label, split)
            if split == "train":
                training_classes.add(label)
    return assignments


def _assign_classes(base: Path, tree: Tree, classes: Collection[str]) -> Assignments:
    """Return the label and the split of each directory of a tree that starts with classes."""
    if not has_class_name(tree, classes):
        _check_single_dataset(base, tree)
    unlabelled_names = {
        name
        for name in tree
        if _UNLABELLED_NAME.fullmatch(name)
        or (parse_split_name(name) in ("val", "test") and name.casefold() != "valid")
        if not match_class(name, classes)
    }
    class_names = tree.keys() - unlabelled_names
    assignments: Assignments = {}
    for name in class_names if len(class_names) > 1 else tree:
        label = normalize_label(name)
        assignments[name,] = (label, "")
        splits = {inner_name: parse_split_name(inner_name) for inner_name in tree[name]}
        if len(set(splits.values()) - {""}) > 1:
            assignments |= {(name, key): (label, split) for key, split in splits.items()}
    return assignments


def _check_single_dataset(base: Path, tree: Tree) -> None:
    """Raise if the directories of `tree` are data sets, whose names would be taken for classes."""

    def is_dataset(name: str) -> bool:
        subtree = _skip_wrappers(tree[name], (), stops_at_split=True)[1]
        if any(_has_subclasses(subtree, inner) for inner in _find_split_directories(subtree, ())):
            return True
        if len(subtree) < 2:
            return False
        is_container = is_container_name(name) and not any(map(is_container_name, subtree))
        return bool(find_normal_classes(subtree)) or is_container

    if dataset_names := [name for name in tree if is_dataset(name)]:
        raise create_multiple_datasets_error(base, dataset_names)


def create_multiple_datasets_error(base: Path, names: Iterable[str]) -> EvolensError:
    """Return the error for a directory `base` whose subdirectories `names` are data sets."""
    names = sorted(names)
    contents = f"{len(names)} data sets" if len(names) > 1 else "a data set next to other images"
    return EvolensError(
        f"{base} holds {contents} ({', '.join(names[:10])}), not class directories. Choose one, "
        f"as in --data.root {quote_argument(str(base / names[0]))}, or list the images to use in "
        "a CSV file with the columns path,label"
    )
