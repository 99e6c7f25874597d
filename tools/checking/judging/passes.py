"""The ways in which an element can pass, so that none passes uncounted."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum

QUANTITIES = {
    "value": "value",
    "gradient": "gradient",
    "tangent": "forward mode",
    "second": "second order",
}


class Way(StrEnum):
    """Beside these, each known difference is a way, by `known_way`."""

    EXACT = "held to the exact answer"
    NEARLY_EXACT = "within aten's own error and 2 ULP of the bound"
    ATEN = "held to aten's answer"
    SILENT_ATEN = "the oracle silent, held to aten's answer"
    NAN_LIKE_ATEN = "NaN like aten's, for a zero upstream at a slope that is not finite"
    FLUSHED = "held to the answer with subnormals flushed"
    NOT_NAN = "only held not to be NaN"
    AT_NAN = "a derivative at a NaN value"
    NOT_FINITE = "not finite, like aten's gradient"
    LOST_STEP = "not finite, where a step of it is not"
    CONVENTION = "left to torch's convention"
    SILENT = "the oracle silent"
    RAISED = "the oracle raised"


HELD = frozenset(
    {Way.EXACT, Way.NEARLY_EXACT, Way.ATEN, Way.SILENT_ATEN, Way.NAN_LIKE_ATEN, Way.FLUSHED}
)
"""The ways that hold an element to a number."""


def known_way(name: str) -> str:
    return f"known difference: {name}"


def pass_name(kind: str, way: str) -> str:
    return f"{QUANTITIES[kind]}: {way}"


def by_quantity(passes: Mapping[str, int]) -> dict[str, Counter[str]]:
    """From counts by `pass_name` to the counts of each quantity's ways."""
    found: dict[str, Counter[str]] = {}
    for name, count in passes.items():
        quantity, _, way = name.partition(": ")
        found.setdefault(quantity, Counter())[way] += count
    return {quantity: found[quantity] for quantity in QUANTITIES.values() if quantity in found}


def unheld_share(ways: Counter[str]) -> float:
    """The share of one quantity's passing elements that no number held."""
    return sum(count for way, count in ways.items() if way not in HELD) / (ways.total() or 1)
