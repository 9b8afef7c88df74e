"""Number and label formatting, for the console and for reports."""


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage. Only exactly 0 and 1 give "0%" and "100%"."""
    if fraction is None:
        return "n/a"
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    if 0.01 <= fraction <= 0.99:
        return f"{fraction:.1%}"
    return f"{min(max(fraction, 0.0001), 0.9999):.2%}"


def format_score(score: float | None) -> str:
    """Format a score in [0, 1] with three decimals. Only exactly 1 gives "1.000"."""
    if score is None:
        return "n/a"
    return f"{score if score > 1 - 1e-9 else min(score, 0.999):.3f}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with its noun: 1 frame, 1,200 frames."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_class_title(label: str, name: str) -> str:
    """Return a class's display name, followed by its label unless the name contains it."""
    return name if label in name.split() or label == name else f"{name} ({label})"
