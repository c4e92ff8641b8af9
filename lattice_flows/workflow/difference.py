"""log Z of one theory minus another's, and so the free energy of an interface."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.finding import Finding
from lattice_flows.config.own_code import NO_OWN_CODE, Function, OwnCode
from lattice_flows.config.reading import ConfigSource, parse, read_values
from lattice_flows.theory import Phi4, Theory
from lattice_flows.theory.lattice import shape_text
from lattice_flows.theory.space import ANTIPERIODIC, PERIODIC
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.run_set import RunSet


def difference(
    config: ConfigSource,
    *overrides: str,
    minus: ConfigSource | Sequence[str],
    out: str | Path,
    action: Function | None = None,
    time_limit: float | None = None,
    progress: bool = True,
) -> Finding:
    """Do what `lattice-flows difference` does: return `log_ratio` = log Z − log Z′, and `ratio` = Z/Z′.

    `minus` is the other theory, its configuration, or the overrides that make it of the first.
    """
    job = Job(progress, time_limit)
    return find_difference(config, overrides, minus, Path(out), OwnCode(action), job)


def interface(
    config: ConfigSource,
    *overrides: str,
    out: str | Path,
    axis: int | None = None,
    time_limit: float | None = None,
    progress: bool = True,
) -> Finding:
    """Do what `lattice-flows interface` does: compare antiperiodic and periodic boundaries along an axis.

    It returns `ratio` = Za/Zp, `free_energy` = −log of that, and `tension`, which is that over the interface's area.
    The axis is the last of the longest by default.
    """
    return find_interface(config, overrides, axis, Path(out), Job(progress, time_limit))


def find_difference(
    config: ConfigSource,
    overrides: Sequence[str],
    minus: ConfigSource | Sequence[str],
    folder: Path,
    own: OwnCode,
    job: Job,
    start: Callable[[], int] = lambda: 0,
) -> Finding:
    points = RunSet(config, overrides, folder, own)
    words: list[Any] = list(minus) if isinstance(minus, list | tuple) else [minus]
    changes = [word for word in words if isinstance(word, str) and "=" in word and not Path(word).is_file()]
    files = [word for word in words if word not in changes]
    if surplus := [*files[1:], *(word for word in changes if not word.lower().startswith("theory."))]:
        raise ValueError(f"--minus takes one configuration, or keys of [theory], not {surplus[0]}")
    first = parse(points.values, own.action)[0]
    base = files[0] if files else first if isinstance(config, Theory) else points.values
    second = parse(read_values(base, changes), own.action)[0]
    if points.folder_of(first) == points.folder_of(second):
        raise ValueError("--minus gives the same theory; name a key that differs, as in --minus theory.lam=5")
    return _compared(points, first, second, job, start)


def find_interface(
    config: ConfigSource,
    overrides: Iterable[str],
    axis: int | None,
    folder: Path,
    job: Job,
    start: Callable[[], int] = lambda: 0,
) -> Finding:
    points = RunSet(config, overrides, folder, NO_OWN_CODE)
    theory = parse(points.values)[0]
    if not isinstance(theory, Phi4):
        raise ValueError("an action of your own holds its boundaries itself; compare two of them with `difference`")
    if axis is None:
        axis = (theory.space.twisted_axes or theory.space.time_axes)[-1]
    if axis not in range(len(theory.shape)):
        raise ValueError(f"--axis is {axis}, but the axes count from 0 to {len(theory.shape) - 1}")
    twisted, plain = (
        replace(theory, boundary=[kind if mu == axis else given for mu, given in enumerate(theory.boundary)])
        for kind in (ANTIPERIODIC, PERIODIC)
    )
    found, area = _compared(points, twisted, plain, job, start), theory.volume / theory.shape[axis]
    log_ratio = found["log_ratio"]
    estimates = {
        "ratio": found["ratio"],
        "free_energy": replace(log_ratio, mean=-log_ratio.mean),
        "tension": replace(log_ratio, mean=-log_ratio.mean / area, error=log_ratio.error / area),
    }
    return replace(found, estimates={name: found[name] for name in ("log_z", "other_log_z")} | estimates)


def _compared(points: RunSet, first: Theory, second: Theory, job: Job, start: Callable[[], int]) -> Finding:
    """The two runs have seeds of their own, so their errors are independent."""
    if not points.settings.sample.needs_flow:
        raise ValueError("sample.algorithm is hmc, but only a flow gives log Z; leave that key out")
    runs = [points.run_of(theory) for theory in (first, second)]
    analyses = [points.analysis(run, job, start) for run in runs]
    problems = [
        f"{run.folder.name}: {problem}"
        for run, analysis in zip(runs, analyses, strict=True)
        for problem in analysis.problems or filter(None, [_why_no_log_z(analysis["log_z"])])
    ]
    ours, theirs = (analysis["log_z"] for analysis in analyses)
    log_ratio = Estimate(
        ours.mean - theirs.mean, math.hypot(ours.error, theirs.error), reason=ours.reason or theirs.reason
    )
    ratio = math.exp(log_ratio.mean) if abs(log_ratio.mean) < 700 else math.nan
    too_far = "it lies beyond the range of a float" if math.isnan(ratio) else None
    estimates = {"log_z": ours, "other_log_z": theirs, "log_ratio": log_ratio}
    estimates["ratio"] = Estimate(ratio, ratio * log_ratio.error, reason=log_ratio.reason or too_far)
    about = [f"{name}: {shape_text(one.shape)}, {one.formula}" for name, one in (("Z", first), ("other Z", second))]
    return Finding(about=about, estimates=estimates, problems=problems, runs=[run.folder.name for run in runs])


def _why_no_log_z(log_z: Estimate) -> str | None:
    return log_z.reason and f"there is no log Z, since {log_z.reason}; give train.steps, and more than it took"
