"""Compares a distilled student with its teacher."""

from collections.abc import Mapping
from typing import Any

COMPARISON_FILE = "teacher.json"
COMPARED_METRICS = {"top1": "Top-1", "escape_rate": "Escape", "overkill_rate": "Overkill"}
_LARGE_GAP = 0.03  # of top-1 accuracy


def compare_with_teacher(
    teacher: Mapping[str, Any], student: Mapping[str, Any], split: str
) -> dict[str, Any]:
    """Return the content of teacher.json, from each model's metrics on `split` and `latency_ms`."""
    gap, speedup = teacher["top1"] - student["top1"], teacher["latency_ms"] / student["latency_ms"]
    images = f"{teacher['count']} {'test' if split == 'test' else 'validation'} images"
    gap_text = f"{100 * abs(gap):.1f} points {'behind' if gap >= 0 else 'ahead of'} its teacher"
    summary = f"On {images}, the student is {gap_text}, and runs at {speedup:.1f} times its speed."
    if gap > _LARGE_GAP:
        summary += " That is far behind: keep the teacher, or allow the student more latency."
    keys = ("parameters", "latency_ms", *COMPARED_METRICS)
    return {
        "split": split,
        "teacher": {key: teacher.get(key) for key in keys},
        "student": {key: student.get(key) for key in keys},
        "summary": summary,
    }
