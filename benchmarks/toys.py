"""The toy experiments of arXiv:2601.10774: a 1D target, a spiral, and five Gaussians on a ring."""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from common import heading, row
from flax import nnx
from scipy.special import logsumexp

from lattice_flows.flows import vector
from lattice_flows.training import fit, forward_kl, reverse_kl

CORNERS = 2 * np.array([[np.cos(a), np.sin(a)] for a in 2 * np.pi * np.arange(5) / 5])


def wiggle_action(x):
    x = x[:, 0]
    return 0.2 * x**4 - jnp.sin(5 * x) * jnp.exp(-5 * x**2) - 2 * jnp.cos(10 * x)


def spiral(count, seed):
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, 5 * np.pi, (count, 1))
    return t * np.hstack([np.cos(t), np.sin(t)]) / 20 + 0.02 * rng.normal(size=(count, 2))


def ring(count, seed):
    rng = np.random.default_rng(seed)
    return CORNERS[rng.integers(5, size=count)] + 0.2 * rng.normal(size=(count, 2))


def ring_log_density(x):
    return logsumexp(-((x[:, None] - CORNERS) ** 2).sum(2) / 0.08, axis=1) - np.log(5 * 2 * np.pi * 0.04)


def radial_flow(layers, stack, spread, rng):
    return [vector.Radial(2, stack, centre=spread * rng.normal(size=2), seed=rng) for _ in range(layers)]


def wiggle_flow(rng):
    """27 cubic conjugations, whose centres start spread over the target."""
    layers = [vector.Elementwise(1, ("cubic",), seed=rng) for _ in range(27)]
    for layer, centre in zip(layers, rng.permutation(np.linspace(-2, 2, 27)), strict=True):
        layer.raw[...] = layer.raw[...].at[:2, 0].set(np.array([2.0, centre]))
    return layers


class Model(NamedTuple):
    layers: object  # from a random generator
    published: str
    steps: int = 4000
    learning_rate: float = 0.01


def coupling_layers(rng):
    return list(vector.coupling_flow(2, layers=8, stack=("rational", "rational", "affine"), seed=rng).layers)


def fourier(modes, published):
    return Model(lambda rng: [vector.FourierRadial(("sinh",) * 9, modes=modes, seed=rng)], published)


MODELS = {
    "wiggle": {"27 cubic conjugations": Model(wiggle_flow, "99%")},
    "spiral": {
        "coupling": Model(coupling_layers, "−0.52", learning_rate=0.003),
        "radial": Model(lambda rng: radial_flow(32, ("sinh",) * 3, 0.4, rng), "−0.79"),
        **{f"Fourier radial, {k} modes": fourier(k, nll) for k, nll in enumerate(["−0.09", "−0.61", "−0.69", "−0.74"])},
    },
    "ring": {
        "coupling": Model(coupling_layers, "", learning_rate=0.003),
        "radial": Model(lambda rng: radial_flow(32, ("sinh",) * 3, 1.5, rng), ""),
    },
}


def trained(target, name, effort=1.0):
    """Train one model, for `effort` times its usual number of steps."""
    model = MODELS[target][name]
    loss = (
        reverse_kl(wiggle_action)
        if target == "wiggle"
        else forward_kl({"spiral": spiral, "ring": ring}[target](10**6, 0))
    )
    flow = vector.VectorFlow(model.layers(np.random.default_rng(0)))
    return fit(flow, loss, steps=round(effort * model.steps), learning_rate=model.learning_rate)[0]


def score(target, flow):
    """The ESS, or the negative log-likelihood of fresh data."""
    if target == "wiggle":
        # By quadrature, so that a missed peak counts.
        x = np.linspace(-4, 4, 8001)[:, None]
        p, q = np.exp(-np.asarray(wiggle_action(x), float)), np.exp(np.asarray(flow.log_prob(x), float))
        return f"{p.sum() ** 2 * 1e-3 / (p * p / q).sum():.1%}"
    return f"{-float(flow.log_prob({'spiral': spiral, 'ring': ring}[target](10**5, 1)).mean()):.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(MODELS))
    heading("Target", "Model", "Parameters", "ESS or negative log-likelihood", "Published")
    for target in parser.parse_args().targets:
        for name, model in MODELS[target].items():
            flow = trained(target, name)
            size = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(flow, nnx.Param)))
            row(target, name, f"{size:,}", score(target, flow), model.published)
        if target == "ring":
            row(target, "exact density", "", f"{-ring_log_density(ring(10**5, 1)).mean():.3f}", "")
