"""`python -m primrefs.tools.scoreboard PAGE REPORT...` writes the scoreboard."""

import sys

from .pages.scoreboard import main

if __name__ == "__main__":
    main(*sys.argv[1:])
