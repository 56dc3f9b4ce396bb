"""The entry point of `python -m headrace`."""

import sys
from pathlib import Path

# `python -m` puts the current folder first on the path. It is removed, because a user's own `jobs`
# or `api` there would hide Headrace's package of that name.
if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parents[1]:
    del sys.path[0]

from headrace.cli import main

main()
