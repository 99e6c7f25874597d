"""The source's folders stay small."""

import pytest
from support import ROOT

SOURCES = sorted(
    path
    for package in ("refs", "decomps", "opinfos", "tools")
    for path in (ROOT / package).rglob("*.py")
)


@pytest.mark.parametrize(
    "folder",
    sorted(
        {
            str(path.parent.relative_to(ROOT))
            for path in SOURCES
            if path.parent.name not in ("ops", "fast")
        }
    ),
)
def test_a_folder_has_at_most_twelve_modules(folder):
    assert len(list((ROOT / folder).glob("*.py"))) <= 12
