"""The coupling at which the ordered and the disordered phase of φ⁶ theory coexist.

The two phases' nearest free fields give a first guess. Each run then measures both free energies, and the next is made
where they would be equal, until that is near enough to reach by reweighting.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.finding import Finding
from lattice_flows.analysis.phase_balance import Balance, delta_of_chains
from lattice_flows.config.own_code import NO_OWN_CODE
from lattice_flows.config.reading import ConfigSource, parse
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.attributes import ModelAttributes
from lattice_flows.storage.files import attributes_if_ours
from lattice_flows.storage.pieces import MODEL
from lattice_flows.theory import Phi4, Theory
from lattice_flows.theory.lattice import shape_text
from lattice_flows.theory.phases import gaussian_coexistence, phase_positions
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.run_set import RunSet

_MOST_RUNS = 10
_NEAR = 1.5  # |Δ| of a run whose chains visit both phases often, so that its verdict speaks for both
_SEPARATE = 0.01  # of a phase's probability may lie between the peaks; the cut then hardly matters
_FIRST_STEP = 0.02  # of the coupling's scale, while only one phase has been seen
_LEAST_WEIGHTS = 10  # effective ones, with which a phase counts as seen


def coexistence(
    config: ConfigSource, *overrides: str, out: str | Path, time_limit: float | None = None, progress: bool = True
) -> Finding:
    """Do what `lattice-flows coexistence` does: return the `m2`, `mu2` or `kappa` at which the phases coexist.

    The value that the configuration gives for that key is only where the search begins.
    """
    return find_coexistence(config, overrides, Path(out), Job(progress, time_limit))


def find_coexistence(
    config: ConfigSource, overrides: Iterable[str], folder: Path, job: Job, start: Callable[[], int] = lambda: 0
) -> Finding:
    points = RunSet(config, overrides, folder, NO_OWN_CODE)
    theory = _checked(parse(points.values)[0], points)
    key = theory.convention.keys[0]
    value, ordered_size = gaussian_coexistence(theory, key)
    search, cut = _Search(value, to_order=1 if key == "kappa" else -1), ordered_size / 2
    runs: list[Theory] = []
    for _ in range(_MOST_RUNS):
        here = theory.with_values({key: search.value})
        analysis = points.analysis(points.run_of(here, runs[-1] if search.sees_both else None), job, start)
        runs.append(here)
        ensemble = load_ensemble(points.folder_of(here))
        balance = Balance.of(ensemble, cut)
        root, slope = _root(ensemble, cut, key) if _sees_both(balance) else (None, math.nan)
        if root is not None and abs(balance.delta) < _NEAR:
            delta = delta_of_chains(ensemble, cut, **{key: root})
            found = replace(delta, mean=root - delta.mean / slope, error=delta.error / abs(slope))
            problems = [*analysis.problems, *filter(None, [found.reason, _why_not_separate(balance)])]
            break
        earlier = (
            x for x in _earlier_values(points, here, key) if root is not None and abs((x - root) * slope) < _NEAR / 2
        )
        search.advance(balance.delta > 0, next(earlier, root))
    else:
        problems = [f"{_MOST_RUNS} runs found no {key} at which both phases count; the transition may be continuous"]
        found = Estimate.unknown(problems[0])
    about = [f"Coexistence on {shape_text(theory.shape)}, from a run at {here.formula}"]
    if theory.labels.keys() - {"kinetic"} or not theory.symmetry.even:
        about.append("The point is this lattice's own; that of an infinite one differs by a power of 1/L.")
    return Finding(
        about=about, estimates={key: found}, problems=problems, runs=[points.folder_of(t).name for t in runs]
    )


def _earlier_values(points: RunSet, like: Theory, key: str) -> Iterator[float]:
    """Yield those at which the folder has a model already, as after a search with fewer draws."""
    for path in sorted(points.folder.glob(f"*/{MODEL}")):
        attrs = attributes_if_ours(path, ModelAttributes)
        if attrs and attrs.theory | {key: like.couplings[key]} == like.to_dict() and attrs.theory != like.to_dict():
            yield attrs.theory[key]


def _checked(theory: Theory, points: RunSet) -> Phi4:
    if not isinstance(theory, Phi4) or len(phase_positions(theory.terms)) < 2:
        raise ValueError("two phases coexist only where theory.c6 is positive, and theory.lam or theory.g negative")
    if theory.convention.keys[0] not in theory.couplings or theory.space.twisted_axes:
        raise ValueError("coexistence tells the phases apart by M, and needs one mass and no antiperiodic boundary")
    if not points.settings.sample.needs_flow:
        raise ValueError("sample.algorithm is hmc, but only a flow gives free energies; leave that key out")
    return theory


class _Search:
    """It follows each run's own prediction while that stays between the values known to be too low and too high."""

    def __init__(self, value: float, *, to_order: int) -> None:
        self.value, self.sees_both = _rounded(value), False
        self._to_order, self._low, self._high = to_order, -math.inf, math.inf
        self._step = _FIRST_STEP * (abs(value) if to_order > 0 else max(abs(value), 1))

    def advance(self, is_ordered: bool, predicted: float | None) -> None:
        direction = -self._to_order if is_ordered else self._to_order
        self._low, self._high = (self.value, self._high) if direction > 0 else (self._low, self.value)
        self.sees_both = predicted is not None
        if predicted is None or not self._low < predicted < self._high:
            is_bracketed = math.isfinite(self._high - self._low)
            predicted = (self._low + self._high) / 2 if is_bracketed else self.value + direction * self._step
            self._step *= 2
        self.value = _rounded(predicted)


def _rounded(value: float) -> float:
    """It names a folder, and must come out the same when the search is resumed."""
    return float(f"{value:.7g}")


def _sees_both(balance: Balance) -> bool:
    return all(one.count * one.ess >= _LEAST_WEIGHTS for one in (balance.ordered, balance.disordered))


def _root(ensemble: Ensemble, cut: float, key: str) -> tuple[float, float]:
    """Return where Δ = 0, and its slope there, by Newton's method. Δ is nearly straight, so three steps will do."""
    value = ensemble.theory.couplings[key]
    step, least = 1e-6 * max(abs(value), 1e-2), value / 2 if key == "kappa" else -math.inf
    for _ in range(3):
        delta, further = (Balance.of(ensemble, cut, **{key: x}).delta for x in (value, value + step))
        slope = (further - delta) / step
        value = max(value - delta / slope, least)
    return value, slope


def _why_not_separate(balance: Balance) -> str | None:
    if balance.share_between <= _SEPARATE:
        return None
    return (
        f"the phases are not separate: {balance.share_between:.0%} of one lies between their peaks; use a larger "
        "lattice, unless the transition is not of first order"
    )
