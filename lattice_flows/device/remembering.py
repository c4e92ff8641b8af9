"""Results that are dear to find, kept beside JAX's compiled programs."""

import hashlib
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import jax

_DIGEST_BYTES = 32


def remembered(name: str, find: Callable[[], bytes]) -> bytes:
    """Return what `find` gives, or gave before under this name. A cache that fails only costs time."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder:
        return find()
    path = Path(folder) / name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    found, temporary = find(), path.with_name(f"{name}.{uuid.uuid4().hex}")
    with suppress(OSError):  # other nodes may be writing the same file
        temporary.write_bytes(hashlib.sha256(found).digest() + found)
        temporary.replace(path)
    return found
