"""The verdict on a run. Each check returns what is wrong and what to do next, or else None."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.convergence import late_memory
from lattice_flows.analysis.cross_checks import CrossChecks
from lattice_flows.analysis.diagnostics import Diagnostics
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.reference import remembers_start
from lattice_flows.analysis.weights import Flaw
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import IDENTITIES, OBSERVABLES
from lattice_flows.theory.gaussian import MAX_WELLS

_SIGMAS = 4.5  # a sound run fails such a test once in 150,000
_DRIFT_SIGMAS = 5.0  # more, since the drift is the largest of a dozen tests
_MIN_SAMPLES = 200  # samples; an error is then known to about a fifth of itself
_MIN_LENGTH = 25  # of a chain, in τ_int; a shorter one cannot show the whole autocorrelation
_ORDERED = 0.65  # a Binder cumulant this near 2/3 leaves room for kinks or flipped sites that were never seen
_EVERY_START = 2 * (MAX_WELLS + 2)  # chains, of which two then start from each well, and from order and disorder
_SEARCHED = 2**18  # draws of an import, for chains that were written in turn
_LONGER = "raise sample.draws"
_MIXED = "set sample.algorithm=mixed, or train longer"
_IMPORT_MORE = "import longer chains"
_OTHER_THEORY = (
    "the fields do not belong to this theory: check its convention and couplings, and that the sampler is exact"
)

Problem = tuple[str, str]
"""What is wrong, and what to do about it in a run of ours."""


class Evidence(NamedTuple):
    """All that the checks look at."""

    ensemble: Ensemble
    estimates: Mapping[str, Estimate]
    diagnostics: Diagnostics
    weight_flaw: Flaw | None
    longest_standstill: int  # draws in a row at which no move was accepted
    drift: float  # of the first draws from the later ones, in σ
    cross_checks: CrossChecks

    @property
    def shortest_chain(self) -> int:
        return int(self.ensemble.lengths.min())

    @property
    def to_mix_better(self) -> str:
        return _MIXED if self.ensemble.flow_alone else _LONGER

    @property
    def to_cross_barriers(self) -> str:
        return _MIXED if self.ensemble.flow_alone else "raise sample.thermalization and sample.chains"


def flawed_weights(e: Evidence) -> Problem | None:
    if e.ensemble.flow_alone and e.weight_flaw:
        return e.weight_flaw.text, _LONGER if e.weight_flaw.needs_only_more_draws else _MIXED
    return None


def nonfinite_proposals(e: Evidence) -> Problem | None:
    """The flow alone never reaches where its weights are not finite. A few such proposals are only overflow."""
    count = e.diagnostics.nonfinite_proposals
    if e.ensemble.flow_alone and count > 1e-3 * e.diagnostics.draws:
        return f"{count:,} proposals had no finite weight", f"check the action, or {_MIXED}"
    return None


def no_estimate(e: Evidence) -> Problem | None:
    for name in e.ensemble.definitions.slow:
        if name in e.estimates and (reason := e.estimates[name].reason):
            return f"{name} has no estimate: {reason}", ""
    return None


def stood_still(e: Evidence) -> Problem | None:
    """A run of n repeats adds n² to a variance that is N·2τ in all, and must not be the bulk of that.

    Up to 20 repeats are usual in any run, and up to 50 with a poor flow.
    """
    n, d = e.longest_standstill, e.diagnostics
    if n > max(e.shortest_chain / 4, 20) or (n > 50 and n**2 > d.draws * d.tau_int):
        return f"a chain stood still for {n:,} draws", e.to_mix_better
    return None


def too_few_samples(e: Evidence) -> Problem | None:
    if (count := e.diagnostics.effective_samples) < _MIN_SAMPLES:
        return f"{count:.0f} effective samples are too few for a reliable error", _LONGER
    return None


def short_chains(e: Evidence) -> Problem | None:
    if e.shortest_chain < _MIN_LENGTH * e.diagnostics.tau_int and not too_few_samples(e):
        return (
            f"chains of {e.shortest_chain:,} draws are short against tau_int = {e.diagnostics.tau_int:.1f}",
            f"{_LONGER}, or lower sample.chains",
        )
    return None


def chains_disagree(e: Evidence) -> Problem | None:
    """Sound chains have R̂² − 1 = (2τ − 1)/n, for halves of n draws, with a scatter that falls with their number.

    We allow six times that scatter. R̂ up to 1.01 always passes and above 1.1 never, as is the common use.
    """
    d = e.diagnostics
    explained = 4 * d.tau_int / e.shortest_chain * (1 + 6 / d.chains**0.5)
    if d.r_hat**2 - 1 > max(0.02, min(explained, 0.2)):
        return f"the chains disagree (R-hat {d.r_hat:.3f})", e.to_mix_better
    return None


def not_thermalized(e: Evidence) -> Problem | None:
    if e.drift > _DRIFT_SIGMAS:
        return f"the first draws lie {e.drift:.0f} sigma from the later ones", "raise sample.thermalization"
    return None


def interleaved(e: Evidence) -> Problem | None:
    """The window of the Γ-method ends long before such a lag, so the errors would miss it."""
    for name in ("magnetization", "phi2") if e.ensemble.is_imported else ():
        series = e.ensemble.read(f"{OBSERVABLES}/{name}", np.s_[:, : max(_SEARCHED // e.ensemble.chains, 1)])
        if lag := late_memory(series, np.fmax(e.estimates[name].tau_int, 0.5)):
            advice = "if the array holds that many chains in turn, reshape it and give --layout draw,chain,lattice"
            return f"draws that lie {lag} apart resemble each other more than those between them", advice
    return None


def peaks_out_of_balance(e: Evidence) -> Problem | None:
    share = e.diagnostics.positive_share
    if e.ensemble.definitions.symmetry.even and not _agrees(share, 0.5):
        found = "one sign" if share.reason else f"M > 0 in {share.mean:.1%} of the draws, not half"
        return f"the two peaks are out of balance: {found}", "set flow.symmetric=true or sample.algorithm=mixed"
    return None


def identity_fails(e: Evidence) -> Problem | None:
    for entry in e.ensemble.definitions.measured:
        found = e.estimates.get(entry.name)
        if entry.exact_mean is None or found is None:
            continue
        if not _agrees(found, exact := entry.exact_mean * e.ensemble.theory.space.components):
            return f"the identity {entry.name} = {exact:g} fails: it is {found}", e.to_mix_better
    return None


def further_identity_fails(e: Evidence) -> Problem | None:
    """Only imported fields are tested so. A merged file has a row for each import."""
    pulls = {
        name: max(abs(mean) / error for mean, error in rows) for name, rows in e.ensemble.group(IDENTITIES).items()
    }
    if failing := [f"{name} by {pull:.0f} sigma" for name, pull in pulls.items() if pull > _SIGMAS]:
        return f"further identities fail: {', '.join(failing)}", _OTHER_THEORY
    return None


def misses_rare_fields(e: Evidence) -> Problem | None:
    if names := e.cross_checks.missed:
        return f"the flow misses rare fields that carry {', '.join(names)}", _MIXED
    return None


def unlike_reference(e: Evidence) -> Problem | None:
    if names := e.cross_checks.unlike_reference:
        return f"the audit's reference chains find other values of {', '.join(names)}", e.to_cross_barriers
    return None


def not_stationary(e: Evidence) -> Problem | None:
    if names := e.cross_checks.not_stationary:
        return f"an exact update of the stored fields moves {', '.join(names)}", e.to_cross_barriers
    return None


def barriers_unchecked(e: Evidence) -> Problem | None:
    unchecked = not e.ensemble.audit.crosses_barriers or e.ensemble.attrs.plain_hmc_draws
    may_have_barriers = e.ensemble.theory.terms is None or e.estimates["binder"].mean > _ORDERED
    if unchecked and may_have_barriers:
        return (
            "draws of format 1 were not audited across barriers, which this theory may have",
            "sample in a new folder",
        )
    return None


def wells_did_not_meet(e: Evidence) -> Problem | None:
    """Enough chains with the reference moves start from every well themselves, and then R̂ shows this."""
    audit = e.ensemble.audit
    relies_on_audit = e.ensemble.flow_alone or e.ensemble.is_imported or e.ensemble.chains < _EVERY_START
    if relies_on_audit and audit.crosses_barriers and remembers_start(audit):
        found = "reference chains from different wells did not meet, so the wells' weights are unknown"
        return found, e.to_cross_barriers
    return None


def _agrees(estimate: Estimate, truth: float) -> bool:
    return abs(estimate.mean - truth) <= _SIGMAS * estimate.error


Check = Callable[[Evidence], Problem | None]
_OF_CHAINS: tuple[Check, ...] = (  # these need the slow observables' estimates
    stood_still,
    too_few_samples,
    short_chains,
    chains_disagree,
    not_thermalized,
    interleaved,
    peaks_out_of_balance,
    identity_fails,
    further_identity_fails,
)
_OF_BARRIERS = (misses_rare_fields, unlike_reference, not_stationary, barriers_unchecked, wells_did_not_meet)
CHECKS: tuple[Check, ...] = (flawed_weights, nonfinite_proposals, no_estimate, *_OF_CHAINS, *_OF_BARRIERS)
_FOR_IMPORTS: dict[Check, str] = {
    **dict.fromkeys((too_few_samples, short_chains), _IMPORT_MORE),
    **dict.fromkeys((stood_still, chains_disagree), f"{_IMPORT_MORE}, or check their sampler"),
    **dict.fromkeys((identity_fails, unlike_reference, not_stationary), _OTHER_THEORY),
    not_thermalized: "leave them out with --discard",
    peaks_out_of_balance: "the action is even, so multiply each field by a random sign and import them again",
    wells_did_not_meet: "sample this theory with a flow to compare",
}
"""What to do in place of changing our own keys."""


def problems(evidence: Evidence) -> list[str]:
    """Return every reason to distrust the chains' estimates."""
    skipped = _OF_CHAINS if no_estimate(evidence) else ()
    other_advice = _FOR_IMPORTS if evidence.ensemble.is_imported else {}
    found = {check: problem for check in CHECKS if check not in skipped and (problem := check(evidence))}
    return ["; ".join(filter(None, (text, other_advice.get(check, advice)))) for check, (text, advice) in found.items()]
