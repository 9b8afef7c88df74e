"""`python -m src.cli`: the `evolens` command, from a checkout."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    venv = Path(__file__).resolve().parents[1] / ".venv"
    if find_spec("evolens"):
        from evolens.cli import main

        sys.exit(main())
    if not venv.is_dir():
        sys.exit("Evolens is not installed yet: run `make install` first.")
    # `make install` cannot activate its environment in the caller's shell.
    interpreter = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    command = [str(interpreter), "-m", "evolens", *sys.argv[1:]]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(interpreter, command)
