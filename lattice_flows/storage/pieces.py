"""The files in a run's folder.

A run stores its draws in segments: small ensemble files that are never changed, each with the chains' state after its
last draw. Where several processes sample, a segment has the draws of the first one's chains, and each other process
writes its *share* beside it. At the run's end they are joined into one file. Its *pieces* are that file, if any, and
the segments since.
"""

import re
from pathlib import Path

from lattice_flows.storage.attributes import EnsembleAttributes
from lattice_flows.storage.files import Reader

CONFIG, MODEL, CHECKPOINT, ENSEMBLE, SEGMENTS = "config.toml", "model.h5", "checkpoint.h5", "ensemble.h5", "segments"
AUDIT_CHECKPOINT = f"{SEGMENTS}/audit.h5"
"""While an audit runs that comes before sampling."""
_SPAN = "-?[0-9]+_-?[0-9]+"


def segment_path(folder: Path, first: int, stop: int) -> Path:
    return folder / SEGMENTS / f"{first}_{stop}.h5"


def share_path(segment: Path, first_chain: int) -> Path:
    return segment.with_stem(f"{segment.stem}_chain{first_chain}")


def shares(folder: Path) -> dict[Path, Path]:
    """Return the files that are named as shares, each with its segment."""
    names = (re.fullmatch(rf"({_SPAN})_chain[0-9]+\.h5", path.name) for path in (folder / SEGMENTS).glob("*.h5"))
    return {folder / SEGMENTS / name[0]: folder / SEGMENTS / f"{name[1]}.h5" for name in names if name}


def span(segment: Path) -> tuple[int, int]:
    """Return a segment's first draw and the one after its last."""
    first, stop = segment.stem.split("_")
    return int(first), int(stop)


def segments(folder: Path) -> list[Path]:
    """Return the files that are named as a run's segments, in the order of their spans."""
    named = (path for path in (folder / SEGMENTS).glob("*.h5") if re.fullmatch(_SPAN, path.stem))
    return sorted(named, key=span)


def pieces(folder: Path) -> list[Path]:
    """Return the files that hold a run's draws, in order and without a gap."""
    # Segments are listed first: if they are joined meanwhile, the joined file is newer than the list.
    longest_from = {span(path)[0]: path for path in segments(folder) if span(path)[0] < span(path)[1]}
    found, position = [], min((first for first in longest_from if first < 0), default=None)
    if (folder / ENSEMBLE).exists():
        with Reader(folder / ENSEMBLE, EnsembleAttributes) as reader:
            found, position = [folder / ENSEMBLE], reader.attrs.next_draw
    while position in longest_from:
        found.append(longest_from[position])
        position = span(found[-1])[1]
    return found


def runs_inside(folder: Path) -> str:
    """Return advice to add to an error if the folder holds other runs, as a scan's does, and otherwise nothing."""
    inner = min(folder.glob(f"*/{ENSEMBLE}"), default=None)
    return f" of its own; name one of the runs in it, such as {inner.parent}" if inner else ""
