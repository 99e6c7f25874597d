"""`python -m primrefs.tools.reference FILE` writes the op reference."""

import sys

from .files import write_whole
from .pages.reference import render

if __name__ == "__main__":
    write_whole(sys.argv[1], render())
