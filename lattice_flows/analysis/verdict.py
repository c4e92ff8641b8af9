"""The verdict on a run: what is wrong with it, in words that say what to do next."""

from collections.abc import Iterator, Mapping
from typing import Any

from lattice_flows.analysis.audit import Audit
from lattice_flows.analysis.cross_checks import CrossChecks
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.storage import Ensemble

SLOW = ("abs_magnetization", "phi2", "action_density")
"""The observables whose slowest sets the number of effective samples."""
_SIGMAS = 4.5
_ORDERED = 0.65  # a Binder cumulant this near 2/3 leaves room for kinks or flipped sites that were never seen
_EVERY_START = 20  # chains, of which two then start from each well, and from order and disorder
_LONGER = "raise sample.draws"
_MIXED = "set sample.algorithm=mixed, or train longer"


def problems(
    observables: Mapping[str, Estimate], diagnostics: Mapping[str, Any], facts: Mapping[str, Any]
) -> Iterator[str]:
    """Yield every reason to distrust the chains' estimates.

    `facts` holds what the diagnostics leave out: `flow_alone` (some chain had no HMC), `weight_flaw`, `symmetric`,
    `shortest` (chain), `longest_standstill` and `drift` (in σ).
    """
    d, better = diagnostics, _MIXED if facts["flow_alone"] else _LONGER
    if facts["flow_alone"] and facts["weight_flaw"]:
        only_short = "effective" in facts["weight_flaw"] and d["ess"] > 0.1
        yield f"{facts['weight_flaw']}; {_LONGER if only_short else _MIXED}"
    if d["nonfinite_proposals"] > 1e-3 * d["draws"] and facts["flow_alone"]:
        yield f"{d['nonfinite_proposals']:,} proposals had no finite weight; check the action, or {_MIXED}"
    for name in SLOW:
        if observables[name].reason:
            yield f"{name} has no estimate: {observables[name].reason}"
            return

    standstill = facts["longest_standstill"]
    # A run of n repeats adds n² to a variance that is N·2τ in all: it must not be the bulk of that.
    if standstill > max(facts["shortest"] / 4, 20) or (standstill > 50 and standstill**2 > d["draws"] * d["tau_int"]):
        yield f"a chain stood still for {standstill:,} draws; {better}"
    if d["effective_samples"] < 200:
        yield f"{d['effective_samples']:.0f} effective samples are too few for a reliable error; {_LONGER}"
    elif facts["shortest"] < 25 * d["tau_int"]:
        yield (
            f"chains of {facts['shortest']:,} draws are short against tau_int = {d['tau_int']:.1f}; "
            f"{_LONGER}, or lower sample.chains"
        )
    # Sound chains have R̂² − 1 = (2τ − 1)/n, for halves of n draws, with a scatter that falls with their number.
    expected = 4 * d["tau_int"] / facts["shortest"] * (1 + 6 / d["chains"] ** 0.5)
    if d["r_hat"] ** 2 - 1 > max(0.02, min(expected, 0.2)):
        yield f"the chains disagree (R-hat {d['r_hat']:.3f}); {better}"
    if facts["drift"] > _SIGMAS + 0.5:
        yield f"the first draws lie {facts['drift']:.0f} sigma from the later ones; raise sample.thermalization"

    share = d["positive_share"]
    if facts["symmetric"] and not _consistent(share, 0.5):
        found = "one sign" if share.reason else f"M > 0 in {share.mean:.1%} of the draws, not half"
        yield f"the two peaks are out of balance: {found}; set flow.symmetric=true or sample.algorithm=mixed"
    identity = observables["schwinger_dyson"]
    if not _consistent(identity, 1.0):
        yield f"the Schwinger-Dyson identity <phi dS/dphi> = 1 fails: it is {identity}; {better}"


def barrier_problems(
    ensemble: Ensemble, audit: Audit, observables: Mapping[str, Estimate], checks: CrossChecks
) -> Iterator[str]:
    """Yield every sign that the chains are held on one side of a barrier."""
    better = _MIXED if ensemble.flow_alone else "raise sample.thermalization and sample.chains"
    if checks.missed:
        yield f"the flow misses rare fields that carry {', '.join(checks.missed)}; {_MIXED}"
    if checks.unlike_reference:
        yield f"the audit's reference chains find other values of {', '.join(checks.unlike_reference)}; {better}"
    if checks.not_stationary:
        yield f"an exact update of the stored fields moves {', '.join(checks.not_stationary)}; {better}"
    unchecked = not audit.crosses_barriers or ensemble.attrs.get("plain_hmc_draws")
    if unchecked and (ensemble.is_custom or observables["binder"].mean > _ORDERED):
        yield "draws of format 1 were not audited across barriers, which this theory may have; sample in a new folder"
    if audit.crosses_barriers and (ensemble.flow_alone or ensemble.chains < _EVERY_START) and audit.remembers_start:
        yield f"reference chains from different wells did not meet, so the wells' weights are unknown; {better}"


def _consistent(estimate: Estimate, truth: float) -> bool:
    return abs(estimate.mean - truth) <= _SIGMAS * estimate.error
