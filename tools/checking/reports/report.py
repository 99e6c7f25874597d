"""`Report`: a check's results, as text and as JSON."""

import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import msgspec

from ...errors import UsageError, printable
from . import text
from .results import Results

FORMAT = "primrefs-check"
VERSION = 1

_OPTIONAL = {"no_gradient", "not_run", "judged", "passes", "detail", "regions", "required"}
"""The keys that a file may lack. They are left out where they are empty."""
_MEGABYTES = 64
_BROKEN_TEXT = re.compile("[\ud800-\udc7f\udd00-\udfff]")
"""Half a surrogate pair, but for those by which Python holds a file name's undecodable bytes."""


class Report(Results):
    """What `check` returns. Printed, it is the summary that the command shows."""

    def __str__(self) -> str:
        return printable(text.render(self))

    def __repr__(self) -> str:
        return printable(f"<Report of {self.heading}: {text.verdict(self)}>")

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, "passed": self.passed, **_keys(self)}
        return json.dumps(document, indent=1, allow_nan=False, default=_keys) + "\n"

    @classmethod
    def load(cls, path: str | Path) -> Self:
        document = _read(path)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise UsageError(f"{path} is not a report of primrefs check")
        if (version := f"{document.get('version')!r:.20}") != str(VERSION):
            raise UsageError(f"{path} has format version {version}; this release reads {VERSION}")
        try:
            report = msgspec.convert(document, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"{path} is damaged: {error}") from error
        # A default must not stand in for a lost key, or a failed run could seem to have passed.
        parts: list[Any] = [report, *report.cells, *report.findings]
        stored = [document, *document.get("cells", ()), *document.get("findings", ())]
        for part, keys in zip(parts, stored, strict=True):
            for key in {field.name for field in fields(part)} - keys.keys() - _OPTIONAL:
                raise UsageError(f"{path} is damaged: it lacks the key {key!r}")
        return report


def _keys(part: Any) -> dict[str, Any]:
    values = {field.name: getattr(part, field.name) for field in fields(part)}
    return {key: value for key, value in values.items() if value or key not in _OPTIONAL}


def _read(path: str | Path) -> Any:
    try:
        with open(path, "rb") as file:
            data = file.read(_MEGABYTES * 10**6 + 1)
        if len(data) <= _MEGABYTES * 10**6:
            return json.loads(data, object_pairs_hook=_sound_object)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply to be a report") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from error
    except TypeError as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    except ValueError as error:
        raise UsageError(f"{path} holds a number with too many digits") from error
    raise UsageError(f"{path} is larger than the limit of {_MEGABYTES} MB")


def _sound_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise TypeError("an object has the same key twice")
    for key, value in pairs:
        if isinstance(value, str) and _BROKEN_TEXT.search(value):
            raise TypeError(f"{key:.100} is not valid Unicode")
    return found
