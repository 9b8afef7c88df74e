"""Class names: normalization, matching across spellings, the normal class, and display names."""

import re
import unicodedata
from collections.abc import Collection

from evolens.data.tab_classes import TAB_CLASSES

DEFAULT_NORMAL_CLASS = "good"  # for good parts that the data gives no class name
# Compared without case, separators or numbers, so "nondefective" covers "0_Non-Defective".
_NORMAL_NAME = re.compile(
    r"zhengchang|normal|good|ok|okay|pass|passed|free|flawless|intact|undamaged|accept(ed|able)?"
    r"|conforming|(no|non|not|without)(defects?|defective|anomaly|anomalous|faults?|faulty|damage)"
    r"|(defect|fault|anomaly)free|正常品?|良品|合格品?|[无無]缺陷|정상|양품"
)
_NEGATIONS = frozenset({"no", "non", "not", "without"})
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\u200b\ufeff]")
_TAB_CLASS_KEYS = {chinese_name: key for key, (chinese_name, _) in TAB_CLASSES.items()}


def normalize_label(label: str) -> str:
    """Return `label` in NFC form, without control characters or surrounding whitespace."""
    return unicodedata.normalize("NFC", _CONTROL_CHARACTERS.sub("", label)).strip()


def get_class_key(label: str) -> str:
    """Return a key that ignores case, full-width forms and the language of a tab class."""
    key = unicodedata.normalize("NFKC", normalize_label(label)).casefold()
    return _TAB_CLASS_KEYS.get(key, key)


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words at separators, digits and camelCase boundaries."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", spaced_name.casefold())


def match_class(label: str, classes: Collection[str]) -> str | None:
    """Return `label` if it is in `classes`, else the only class with the same key, else None."""
    if label in classes:
        return label
    matches = [name for name in classes if get_class_key(name) == get_class_key(label)]
    return matches[0] if len(matches) == 1 else None


def find_normal_classes(classes: Collection[str]) -> list[str]:
    """Return the classes that have a usual name for good parts.

    Words that start or end every class name are ignored, as `MT` in `MT_Free` and `MT_Crack`.
    """
    words = [split_words(name) for name in classes]
    stripped_words = [list(name_words) for name_words in words]
    for index in (0, -1):
        while all(len(name_words) > 1 for name_words in stripped_words) and len(classes) > 1:
            affixes = {name_words[index] for name_words in stripped_words}
            if len(affixes) > 1 or affixes & _NEGATIONS:
                break
            for name_words in stripped_words:
                del name_words[index]
    return [
        name
        for name, *spellings in zip(classes, words, stripped_words, strict=True)
        if any(_NORMAL_NAME.fullmatch("".join(spelling)) for spelling in spellings)
    ]


def get_display_name(label: str) -> str:
    """Return the Chinese and English names of a tab class, or any other `label` unchanged."""
    return " ".join(TAB_CLASSES.get(get_class_key(label), (label,)))
