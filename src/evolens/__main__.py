"""`python -m evolens`."""

import sys

from evolens.cli import main

if __name__ == "__main__":
    sys.exit(main())
