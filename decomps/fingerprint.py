"""What torch's disk caches must know about our code, since they key on neither tables nor hooks."""

import hashlib
from collections.abc import Iterable
from importlib import resources

from .. import refs
from ..refs.semantics import Semantics
from . import fast
from .catalog import Overload


def _source_digest() -> str:
    digest = hashlib.sha256()
    for package in (refs.__name__, __package__, fast.__name__):
        for file in sorted(resources.files(package).iterdir(), key=lambda file: file.name):
            if file.name.endswith((".py", ".pyc")):
                digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


# Read on import: by the first compile, the files may no longer be the code that is running.
_SOURCE = _source_digest()


def fingerprint(semantics: Semantics, overloads: Iterable[Overload]) -> str:
    parts = [_SOURCE, repr(semantics), *(str(overload.functional) for overload in overloads)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
