"""The names under which directories, label files and cells refer to a split."""

import re

from evolens.data.class_names import split_words

_GENERIC_WORD = r"set|data|dataset|images?|imgs?|files|dir|folder|split|集|数据"
_SPLIT_WORDS = {
    split: re.compile(rf"({pattern})({_GENERIC_WORD})*")
    for split, pattern in {
        "train": "train|training|trainval|训练|訓練",
        "val": "val|valid|validation|validate|dev|验证|驗證",
        "test": "test|testing|eval|evaluation|holdout|测试|測試",
    }.items()
}


def find_split_word(name: str) -> tuple[str, str]:
    """Return the split that `name` mentions, and its other words without generic ones.

    `seg_train_images` gives `("train", "seg")`. The split is "" unless exactly one is mentioned.
    """
    splits, other_words = [], []
    for word in split_words(name):
        matches = [split for split, pattern in _SPLIT_WORDS.items() if pattern.fullmatch(word)]
        splits += matches
        if not matches and not re.fullmatch(_GENERIC_WORD, word):
            other_words.append(word)
    if splits == ["train", "val"]:  # validation is carved from it
        splits.pop()
    return splits[0] if len(splits) == 1 else "", "_".join(other_words)


def parse_split_name(name: str) -> str:
    """Return the split if `name` means nothing else, as `TrainingSet` or `val2017`; else ""."""
    split, other_words = find_split_word(name)
    return "" if other_words else split
