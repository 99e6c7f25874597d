"""The checker, watch and the command line."""

from typing import TYPE_CHECKING, Any

from .checking.reports.report import Report

if TYPE_CHECKING:
    from .checking.checker import check
    from .checking.targets.programs import exported
    from .matching.assertion import assert_matches
    from .watching.session import watch

__all__ = ["Report", "assert_matches", "check", "exported", "watch"]


def __getattr__(name: str) -> Any:
    # The command line starts in this package, and should not wait for torch to show its help.
    if name == "watch":
        from .watching.session import watch

        return watch
    if name == "assert_matches":
        from .matching.assertion import assert_matches

        return assert_matches
    if name == "exported":
        from .checking.targets.programs import exported

        return exported
    if name != "check":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .checking.checker import check

    return check
