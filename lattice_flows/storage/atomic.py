"""Files that are whole or absent."""

import io
import itertools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_TEMPORARY = ".lattice_flows.tmp"


class _Patient(io.FileIO):
    """A file that keeps a failure to write for later: HDF5 cannot close cleanly once it has seen one."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            if self.failure is None:
                return super().write(data)
        except OSError as error:
            self.failure = error
        self.seek(len(data), os.SEEK_CUR)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0


@contextmanager
def atomic(path: str | Path, *, overwrite: bool = True) -> Iterator[IO[bytes]]:
    """Yield a temporary file that takes the place of `path` once all of it is on disk. Its folder is made."""
    path = Path(path).expanduser()
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists already; remove it, or choose another name")
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_TEMPORARY}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        raw = _Patient(str(temporary), "w+")
        try:
            with io.BufferedRandom(raw) as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
        finally:
            if raw.failure:  # whatever else went wrong followed from it
                raise raw.failure
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if temporary.exists():
            temporary.unlink()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # or a power cut could undo the renaming, but not the deletions that rely on it
    finally:
        os.close(folder)


def remove_leftovers(folder: Path, names: str) -> None:
    """Delete what `atomic` left behind when it was killed while writing files whose names match the pattern."""
    for path in folder.glob(f".{names}.????????{_TEMPORARY}"):
        path.unlink()


def keep_original(path: Path) -> None:
    """Move a user's file out of the way of ours, from NAME.EXT to NAME.original.EXT or the next free such name."""
    names = (path.with_stem(f"{path.stem}.original{number if number > 1 else ''}") for number in itertools.count(1))
    with suppress(FileNotFoundError):  # another task of a scan has moved it
        path.rename(next(name for name in names if not name.exists(follow_symlinks=False)))
