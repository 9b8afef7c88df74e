"""What the benchmarks share."""

import json
import sys
from pathlib import Path

OUTPUT_DIRECTORY = Path(__file__).parent / "out"


def print_table(rows):
    """Print dicts as a Markdown table."""
    print("\n| " + " | ".join(rows[0]) + " |\n|" + "---|" * len(rows[0]))
    for row in rows:
        cells = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row.values())
        print("| " + " | ".join(cells) + " |", flush=True)


def get_or_measure(path, measure, *args):
    """Return the JSON in `path`, which `measure(*args)` produces on the first call."""
    if not path.exists():
        path.write_text(json.dumps(measure(*args)), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def parse_own_and_forwarded_args(parser):
    """Return the benchmark's own arguments, and the flags after `--`."""
    words = [*sys.argv[1:], "--"]
    return parser.parse_args(words[: words.index("--")]), words[words.index("--") + 1 : -1]


def get_tab_frames(count, size=3000):
    """Return a directory of synthetic tab frames, drawn once."""
    from evolens.data.synthetic.generator import draw_dataset

    directory = OUTPUT_DIRECTORY / f"tabs-{count}-{size}"
    draw_dataset(directory, count=count, size=size)
    return directory
