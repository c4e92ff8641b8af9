"""The constraint effective potential: a flow and chains for each umbrella window, from the valley outwards."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lattice_flows.analysis.blocks import MIN_BLOCKS
from lattice_flows.analysis.potential import Potential, WindowSums, combined
from lattice_flows.config.defaults import for_windows
from lattice_flows.config.reading import ConfigSource, parse, read_values
from lattice_flows.config.settings import Settings
from lattice_flows.storage.atomic import atomic, keep_original
from lattice_flows.theory import Phi4, Theory
from lattice_flows.theory.lattice import shape_text
from lattice_flows.theory.umbrella import Terrain
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.lock import locked

if TYPE_CHECKING:
    from lattice_flows.workflow.windows import Window, Windows

TABLE = "potential.csv"
_REACH = 8  # in U, to which the windows go on beyond the outermost peak; the last one's tail adds a few more
_MOST_WINDOWS = 1000
_LEAST_DRAWS = 4096


def potential(
    config: ConfigSource, *overrides: str, out: str | Path, time_limit: float | None = None, progress: bool = True
) -> Potential:
    """Do what `lattice-flows potential` does: return −log P(M), down to the valley between the peaks."""
    return find_potential(config, overrides, Path(out), Job(progress, time_limit))


def find_potential(
    config: ConfigSource, overrides: Iterable[str], folder: Path, job: Job, start: Callable[[], int] = lambda: 0
) -> Potential:
    theory, settings = _checked(*parse(read_values(config, overrides)))
    folder, terrain = folder.expanduser(), Terrain.of(theory)
    with locked(folder):
        start()
        from lattice_flows.workflow.windows import Windows

        windows = Windows(theory, settings, terrain, folder, job)
        sums = [WindowSums.of(w.umbrella, windows.draws(w), terrain) for w in _outwards(windows, theory, terrain)]
        about = f"{shape_text(theory.shape)}, {theory.formula}; {len(sums)} windows"
        found = combined(sums, terrain, even=theory.symmetry.even, about=about)
        _write_table(folder / TABLE, found.to_csv())
    return replace(found, runs=[folder.name])


def _checked(theory: Theory, settings: Settings) -> tuple[Phi4, Settings]:
    if not isinstance(theory, Phi4) or theory.space.is_vector:
        raise ValueError("the potential is for φ⁴ theory with one component; plot a run's histogram for any other")
    if theory.space.twisted_axes:
        raise ValueError("with an antiperiodic boundary, M only says where the interface is, and has no potential")
    if unused := {"start_from", "ensemble"} & settings.train.to_dict().keys():
        raise ValueError(f"train.{unused.pop()} is given, but each window's flow starts from the one before")
    settings = for_windows(theory, settings)
    if (
        settings.train.steps == 0
        or settings.sample.draws < _LEAST_DRAWS
        or (settings.sample.chains or 0) < 4 * MIN_BLOCKS
    ):
        raise ValueError(f"each window needs training, {_LEAST_DRAWS} sample.draws and {4 * MIN_BLOCKS} sample.chains")
    return theory, settings


def _outwards(windows: Windows, theory: Phi4, terrain: Terrain) -> Iterator[Window]:
    """Yield the first window, those above it, and those below it. For an even action the last reaches zero."""
    yield (first := windows.first())
    for direction in (1, -1):
        last, lowest = first, first.height
        for _ in range(_MOST_WINDOWS):
            is_beyond = direction * last.mean > terrain.peaks[-1] - 2 * last.spread and last.height > lowest + _REACH
            if is_beyond or (direction < 0 and theory.symmetry.even and last.mean < last.spread):
                break
            yield (last := windows.following(last, direction))
            lowest = min(lowest, last.height)
        else:
            raise FloatingPointError(f"{_MOST_WINDOWS} windows do not span the potential; use a smaller lattice")


def _write_table(path: Path, text: str) -> None:
    """A different file of that name is kept, whether it is the user's or of fewer draws."""
    if path.exists() and path.read_bytes() != text.encode():
        keep_original(path)
    with atomic(path) as stream:
        stream.write(text.encode())
