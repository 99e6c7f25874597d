"""Reading users' files, and writing ours whole or not at all."""

import codecs
import os
import tempfile
from pathlib import Path

from .errors import UsageError


def read_text(path: str | Path) -> str:
    """UTF-8, or UTF-16 with the mark that Windows tools put before it."""
    try:
        data = Path(path).read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8 text") from error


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
