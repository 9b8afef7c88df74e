"""Renders templates as self-contained pages. Every value is escaped unless it is `Markup`."""

import os
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from evolens.core.formatting import format_count, format_percent, format_score
from evolens.reporting.result_files import write_result

_environment = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters.update(
    format_percent=format_percent, format_count=format_count, format_score=format_score
)


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, escaping the surrogates that a non-UTF-8 file name decodes to."""
    return text.encode("utf-8", "backslashreplace")


def render_template(template_name: str, **variables: Any) -> str:
    """Render a file of `templates/`."""
    return _environment.get_template(template_name).render(variables)


def write_page(path: Path, template_name: str, paths: Sequence[str] = (), **variables: Any) -> None:
    """Render a template that extends base.html, for the frames at `paths`, as a result file."""
    prefix = os.path.commonprefix(paths)  # noqa: RUF071 (truncated to a separator below)
    variables |= {
        "paths": paths,
        "path_prefix": re.sub(r"[^/\\]*$", "", prefix),  # a shared report must not disclose it
        "date": datetime.now().strftime("%Y-%m-%d %H:%M"),
    }
    write_result(path, encode_text(render_template(template_name, **variables)))
