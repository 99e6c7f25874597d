"""`python -m primrefs.tools.reference FILE` writes the op reference."""

import sys
import warnings

from .files import write_whole
from .pages.reference import render

if __name__ == "__main__":
    # The examples are edges, and some draw a warning from torch.
    warnings.simplefilter("ignore")
    write_whole(sys.argv[1], render())
