"""`evolens synth`."""

import logging
from collections.abc import Sequence

from evolens.commands.arguments import parse_function_args
from evolens.core.allocator import configure_allocator
from evolens.core.console import quote_argument
from evolens.data.synthetic.generator import draw_dataset

logger = logging.getLogger(__name__)


def main(args: Sequence[str]) -> None:
    """Run the command."""
    configure_allocator()
    options = parse_function_args("synth", draw_dataset, args)
    draw_dataset(**options)
    directory, size = options["directory"], options["size"]
    frame_count = options["count"] * (1 + options["repeats"])
    logger.info(f"{frame_count} synthetic frames of {size} x {size} pixels are in {directory}")
    logger.info(f"Next: evolens fit --config tabs.yaml --data.root {quote_argument(directory)}")
