"""Plots of an ensemble. Each takes an ensemble or its path, draws on `ax` or on new axes, and returns them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lattice_flows.analysis.correlators import Correlators, correlators
from lattice_flows.analysis.observables import chain_table
from lattice_flows.analysis.profiles import profiles
from lattice_flows.analysis.source import Source
from lattice_flows.analysis.style import axes, legend, line, style, symbol
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.layout import (
    AUDIT,
    HISTORY,
    LOG_WEIGHT,
    OBSERVABLES,
    PROPOSALS,
    TARGET_LOG_WEIGHT,
    ZERO_MODE_MAP,
)

_MAX_VALUES = 2**20  # in a histogram


def _spread_out(ensemble: Ensemble, path: str) -> np.ndarray:
    """Return a bounded number of a series' finite values, from all along the chains."""
    stride = -(-ensemble.draws // _MAX_VALUES)
    values = ensemble.read(path, np.s_[:, ::stride])
    return values[np.isfinite(values)]


def training_curve(source: Any, ax: Axes | None = None) -> Axes:
    """The variance of log w over each batch, which is about −log ESS. It takes a model as well as an ensemble."""
    path = f"{HISTORY}/variance"
    variance = source.history.get("variance") if hasattr(source, "history") else load_ensemble(source).read(path)
    if variance is None:
        raise ValueError("this model has had no training")
    ax = axes(ax, title="Training", xlabel="step", ylabel=r"var$(\log w)$", yscale="log")
    steps = np.array_split(np.arange(len(variance)), min(len(variance), 200))
    ax.plot([part.mean() for part in steps], [np.median(variance[part]) for part in steps])
    return ax


def trace(ensemble: Source, ax: Axes | None = None, *, name: str = "magnetization", draws: int = 300) -> Axes:
    """The first draws of the first chains."""
    series = load_ensemble(ensemble).read(f"{OBSERVABLES}/{name}", np.s_[:3, :draws])
    ax = axes(ax, title="First draws of three chains", xlabel="draw", ylabel=symbol(name))
    for number, chain in enumerate(series):
        ax.plot(chain, **line(number), alpha=0.8, drawstyle="steps-post")
    return ax


def magnetization_histogram(ensemble: Source, ax: Axes | None = None) -> Axes:
    """The distribution of M along the chains, against that of the flow's proposals."""
    ensemble = load_ensemble(ensemble)
    groups = {"chains": f"{OBSERVABLES}/magnetization", "proposals": f"{PROPOSALS}/magnetization"}
    values = {label: _spread_out(ensemble, path) for label, path in groups.items() if path in ensemble.shapes}
    reach = max(abs(m).max(initial=1e-9) for m in values.values())
    ax = axes(ax, title="Magnetization", xlabel="$M$", ylabel="$P(M)$")
    for label, m in values.items():
        shading = {"fill": True, "alpha": 0.5} if label == "chains" else line(3) | {"linestyle": "-"}
        ax.stairs(*np.histogram(m, 101, (-reach, reach), density=True), **shading, label=label)
    return legend(ax)


def autocorrelation(ensemble: Source, ax: Axes | None = None, *, names: Sequence[str] = ()) -> Axes:
    """ρ(t), as far as the window over which it is summed. By default, of the slow observables."""
    ensemble = load_ensemble(ensemble)
    table = chain_table(ensemble)
    ax = axes(ax, title="Autocorrelation", xlabel="$n$ (draws)", ylabel=r"$\rho(n)$")
    ax.axhline(0, color="grey", linewidth=0.5)
    for number, name in enumerate(names or [name for name in ensemble.definitions.slow if name in table.names]):
        estimate, rho, *_ = table.analyze(name)
        label = rf"{symbol(name)}, $\tau_\mathrm{{int}}$ = {estimate.tau_int:.2f}"
        ax.errorbar(np.arange(len(rho)) * table.size, rho, **style(number) | line(number), label=label)
    ax.locator_params(axis="x", integer=True)
    return legend(ax)


def weights(ensemble: Source, ax: Axes | None = None) -> Axes:
    """The log-weights of the proposals and of the reference chains. Those far to the right are what the flow misses."""
    ensemble = load_ensemble(ensemble)
    own = _spread_out(ensemble, LOG_WEIGHT)
    if not own.size:
        raise ValueError(f"{ensemble.name} holds no importance weights")
    paths = [p for p in (TARGET_LOG_WEIGHT, f"{AUDIT}/target_log_weight") if p in ensemble.shapes]
    values = {"proposals": own} | ({"reference chains": _spread_out(ensemble, paths[0])} if paths else {})
    log_mean = np.logaddexp.reduce(own) - np.log(own.size)
    span = np.quantile(own, 1e-3) - log_mean, max(v.max(initial=-np.inf) for v in values.values()) - log_mean + 1e-6
    ax = axes(ax, title="Weights", xlabel=r"$\log(w/\langle w\rangle)$", ylabel="density", yscale="log")
    for number, (label, log_weight) in enumerate(values.items()):
        ax.hist(log_weight - log_mean, 60, range=span, density=True, histtype="step", **line(number), label=label)
    return legend(ax)


def _half_curves(ax: Axes, found: Correlators, name: str) -> Axes:
    """Draw a curve along time, or its longitudinal and transverse parts."""
    if found.reason:
        raise ValueError(f"there are no correlators: {found.reason}")
    for number, (label, part) in enumerate((found.parts or {"": found}).items()):
        mean, error = (values[: len(values) // 2 + 1] for values in getattr(part, name))
        ax.errorbar(np.arange(len(mean)), mean, error, **style(number), label=label)
    ax.locator_params(axis="x", integer=True)
    return legend(ax)


def correlator(ensemble: Source, ax: Axes | None = None) -> Axes:
    """The zero-momentum correlator."""
    ax = axes(ax, title="Zero-momentum correlator", xlabel="$t$", ylabel="$C(t)$", yscale="log")
    return _half_curves(ax, correlators(ensemble), "zero_momentum")


def effective_mass(ensemble: Source, ax: Axes | None = None) -> Axes:
    """The effective mass, wherever it can be estimated."""
    found = correlators(ensemble)
    title = "Effective mass: the tunnelling gap" if found.tunnelling else "Effective mass"
    return _half_curves(axes(ax, title=title, xlabel="$t$", ylabel=r"$m_\mathrm{eff}(t)$"), found, "effective_mass")


def profile(ensemble: Source, ax: Axes | None = None, *, name: str = "phi2") -> Axes:
    """⟨φ²⟩ on each site, or with `name` "phi" the field's mean; above two dimensions, in the middle plane."""
    found = profiles(ensemble)
    if found.reason:
        raise ValueError(f"there are no profiles: {found.reason}")
    curve, label = found.curves()[name], {"phi": r"$\langle\phi\rangle$", "phi2": r"$\langle\phi^2\rangle$"}[name]
    ax = axes(ax, title=f"Profile of {label}")
    if curve.mean.ndim == 1:
        ax.errorbar(np.arange(len(curve.mean)), *curve, **style(0))
        return axes(ax, xlabel="$x$", ylabel=label)
    plane = curve.mean[:, :, *(side // 2 for side in curve.mean.shape[2:])]
    ax.figure.colorbar(ax.imshow(plane, origin="lower"), ax=ax, label=label)
    return _as_plane(ax)


def _as_plane(ax: Axes) -> Axes:
    ax.locator_params(integer=True)
    return axes(ax, xlabel="$x_1$", ylabel="$x_0$")


def zero_mode_map(ensemble: Source, ax: Axes | None = None) -> Axes:
    """The trained zero-mode bijection, against the identity."""
    u, f = (load_ensemble(ensemble).read(f"{ZERO_MODE_MAP}/{name}") for name in "uf")
    ax = axes(ax, title="Zero-mode bijection", xlabel="$u$", ylabel="$f(u)$")
    ax.plot(u, u, ":", color="grey")
    ax.plot(u, f)
    return ax


def field(ensemble: Source, ax: Axes | None = None, *, chain: int = 0, index: int = 0) -> Axes:
    """One stored field's first component; above two dimensions, its first plane."""
    ensemble = load_ensemble(ensemble)
    phi = ensemble.fields(np.s_[chain, index]).reshape(*ensemble.shape, -1)[..., 0]
    ax = axes(ax, title=f"A field of chain {chain}")
    if phi.ndim == 1:
        ax.plot(phi, ".-")
        return axes(ax, xlabel="$x$", ylabel=r"$\phi$")
    plane = phi.reshape(*phi.shape[:2], -1)[..., 0]
    image = ax.imshow(plane, cmap="RdBu_r", vmin=-abs(plane).max(), vmax=abs(plane).max(), origin="lower")
    ax.figure.colorbar(image, ax=ax, label=r"$\phi$")
    return _as_plane(ax)
