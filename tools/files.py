"""Reading users' files, and writing ours whole or not at all."""

import codecs
import itertools
import os
import re
import sys
import tempfile
from pathlib import Path

from .errors import UsageError, printable

DEEPEST = 32
"""How deep a JSON or TOML file may nest. Ours go 5 deep."""

_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)


def read_text(path: str | Path, megabytes: int = 64) -> str:
    """UTF-8, or UTF-16 with the mark that Windows tools put before it."""
    try:
        with open(path, "rb") as file:
            data = file.read(megabytes * 10**6 + 1)
        if len(data) > megabytes * 10**6:
            raise UsageError(f"{path} is larger than the limit of {megabytes} MB")
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8 text") from error


def read_document(path: str | Path, megabytes: int) -> str:
    """JSON or TOML. Their parsers overflow the stack or take minutes on one that nests deeply."""
    text = read_text(path, megabytes)
    bare = _STRING_OR_COMMENT.sub("", text)
    depths = itertools.accumulate(1 if c in "[{" else -1 for c in re.sub(r"[^][{}]+", "", bare))
    dotted_key = "." * DEEPEST in re.sub(r"[^.,=\n]+", "", bare)
    if dotted_key or DEEPEST + 1 in depths:
        raise UsageError(f"{path} is nested deeper than the limit of {DEEPEST} levels")
    return text


def require_version(path: str | Path, version: object, readable: int) -> None:
    if version != readable:
        is_small = isinstance(version, int) and abs(version) < 10**6
        found = f"format version {version}" if is_small else "no valid format version"
        raise UsageError(f"{path} has {found}; this release reads {readable}")


def show(text: str) -> None:
    """Print text that holds others' words, in whatever encoding the terminal has."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def _is_stream(path: Path) -> bool:
    """A device or pipe, such as /dev/stdout, which must be written to and not replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def require_writable(path: str | Path) -> None:
    """Find out before the long work whether its result can be saved."""
    if Path(path).is_dir() or str(path).endswith(os.sep):
        raise UsageError(f"cannot write {path}: it names a directory")
    try:
        if Path(path).exists() and not os.access(path, os.W_OK):
            raise UsageError(f"cannot write {path}: Permission denied")
        if not _is_stream(Path(path)):
            tempfile.NamedTemporaryFile(dir=Path(path).resolve().parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def write_whole(path: str | Path, text: str) -> None:
    """A reader finds the old file or the new one, never a part."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if _is_stream(Path(path)):
            Path(path).write_bytes(data)
            return
        final = Path(path).resolve()
        with tempfile.TemporaryDirectory(dir=final.parent, prefix=".primrefs-") as folder:
            draft = Path(folder) / "draft"
            draft.write_bytes(data)
            draft.replace(final)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
