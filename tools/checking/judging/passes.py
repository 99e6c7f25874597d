"""The ways in which an element can pass, so that none passes uncounted."""

from enum import StrEnum

from ..reports.results import QUANTITIES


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


def known_way(name: str) -> str:
    return f"known difference: {name}"


def pass_name(kind: str, way: str) -> str:
    return f"{QUANTITIES[kind]}: {way}"
