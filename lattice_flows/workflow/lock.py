"""Holding a run's folder for one job."""

import errno
import fcntl
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lattice_flows.storage.atomic import remove_leftovers
from lattice_flows.storage.pieces import CHECKPOINT, CONFIG, ENSEMBLE, MODEL, SEGMENTS

_held: set[Path] = set()
"""The folders that this process has locked: an fcntl lock keeps out only other processes."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for one job. The system releases the lock when the process ends, however it ends."""
    busy = OSError(
        f"another job is working in {folder}; wait for it, choose another folder, or pass --distributed "
        "if the two are ranks of one job"
    )
    if (place := folder.resolve()) in _held:
        raise busy
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise OSError(error.errno, f"cannot write to the folder {folder}: {error.strerror}") from error
    with lock:
        if not _take(lock):
            raise busy
        for name in (CONFIG, MODEL, CHECKPOINT, ENSEMBLE):
            remove_leftovers(folder, name)
        remove_leftovers(folder / SEGMENTS, "*.h5")
        _held.add(place)
        try:
            yield
        finally:
            _held.remove(place)


def _take(lock: IO[str]) -> bool:
    """Return False if another process holds the lock. Unlike flock, fcntl's locks reach across nodes on GPFS."""
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        warnings.warn(f"{lock.name} cannot be locked ({error.strerror}), so start no second job there", stacklevel=1)
    return True
