"""The results of the checks on a data set."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from evolens.core.errors import EvolensError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    """An error in a data set, or a warning, with its remedy."""

    kind: str
    message: str
    advice: str
    items: Sequence[str] = ()  # the files or classes concerned
    fatal: bool = False  # training would give a wrong result

    def format_text(self, limit: int = 10) -> str:
        """Format the finding for a terminal, with at most `limit` of its items."""
        lines = [f"{self.message}. {self.advice}.", *self.items[:limit]]
        if len(self.items) > limit:
            lines.append(f"and {len(self.items) - limit} more (`evolens audit --json` lists all)")
        return "\n  ".join(lines)


def create_findings(
    kind: str, items: Sequence[str], summary: str, advice: str, fatal: bool = False
) -> list[Finding]:
    """Return one finding that counts `items`, or an empty list if there are no items."""
    return [Finding(kind, f"{summary}: {len(items)}", advice, items, fatal)] if items else []


def report_findings(findings: Iterable[Finding]) -> None:
    """Log the warnings, and raise `EvolensError` if any finding is fatal."""
    fatal = []
    for finding in findings:
        if finding.fatal:
            fatal.append(finding.format_text())
        else:
            logger.info(finding.format_text())
    if fatal:
        raise EvolensError("\n".join(fatal))
