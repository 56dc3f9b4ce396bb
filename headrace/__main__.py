"""The entry point of `python -m headrace`."""

import sys
from pathlib import Path

# `python -m` searches the current folder first, where a user's own `jobs` or `api` would hide ours.
if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parents[1]:
    del sys.path[0]

from headrace.cli import main

main()
