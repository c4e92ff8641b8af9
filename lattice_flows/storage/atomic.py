"""Files that are whole or absent."""

import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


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
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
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


def remove_leftovers(folder: Path) -> None:
    """Delete what `atomic` left behind when its process was killed."""
    for path in folder.glob(".*.????????.tmp"):
        path.unlink()
