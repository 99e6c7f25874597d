"""Reading the TOML that users write by hand: profiles, and the checker's known differences."""

import itertools
import json
import re
import tomllib
from pathlib import Path
from typing import Any

_DEEPEST = 32

_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)


class TomlFile:
    """A file that cannot be read, or is of another format version, raises `ValueError`."""

    def __init__(self, path: str | Path, version: int, kilobytes: int) -> None:
        self.path, text = path, _text(path, kilobytes)
        self.lines = text.split("\n")
        try:
            self.keys: dict[str, Any] = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            # The quoted line shows what an editor hides, such as a no-break space.
            at = re.search(r"at line (\d+)", str(error))
            line = f": {self.lines[int(at[1]) - 1][:100]!r}" if at else ""
            raise ValueError(f"{path} is not valid TOML: {error}{line}") from error
        except ValueError as error:
            raise ValueError(f"{path} holds a number with too many digits") from error
        found = self.keys.get("version", version)
        if type(found) is not int or abs(found) > 10**6:
            advice = f"version must be a small whole number with no quotes: version = {version}"
            raise self.error(advice, "version")
        if found != version:
            raise self.error(f"format version {found}; this release reads {version}", "version")

    def error(
        self, message: str, key: str, name: str | None = None, within: range | None = None
    ) -> ValueError:
        """It names the line of `key`, or of `name` in its list. tomllib keeps no positions."""
        within = within or range(len(self.lines))
        pattern = re.compile(rf"""(^|[\[{{,])\s*+["']?{re.escape(key[:100])}["']?\s*[=\].]""")
        code = {n: self.lines[n].partition("#")[0] for n in within}
        start = next((n for n in within if pattern.search(code[n])), within.start)
        quoted = () if name is None else (f'"{name}"', f"'{name}'")
        holding = (n for n in range(start, within.stop) if any(x in code[n] for x in quoted))
        return ValueError(f"{self.path}:{next(holding, start) + 1}: {message}")


def _text(path: str | Path, kilobytes: int) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(kilobytes * 1000 + 1)
        if len(data) > kilobytes * 1000:
            raise ValueError(f"{path} is larger than the limit of {kilobytes:,} kB")
        # This knows the marks that Windows tools put before UTF-8 and UTF-16.
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}:{line}: this is neither UTF-8 nor UTF-16 text") from error

    # The parser overflows the stack on deep brackets, and takes minutes on a long dotted key.
    bare = _STRING_OR_COMMENT.sub("", text)
    depths = itertools.accumulate(1 if c in "[{" else -1 for c in re.sub(r"[^][{}]+", "", bare))
    if _DEEPEST + 1 in depths or "." * _DEEPEST in re.sub(r"[^.,=\n]+", "", bare):
        raise ValueError(f"{path} is nested deeper than the limit of {_DEEPEST} levels")
    return text
