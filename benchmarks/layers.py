"""Time every layer forward, inverse and for its gradient, under a plain jax.jit, beside bijx where it has the same."""

import sys
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from common import heading, row
from flax import nnx
from with_bijx import bijx

from lattice_flows.bijections import LogisticMixtureCDF, StackSpec
from lattice_flows.flows import vector

POINTS, DIM, HIDDEN = 2**15, 8, (32, 32)
rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
THEIR_FAMILY = {
    "rational": bijx.CubicRational,
    "sinh": bijx.SinhConjugation,
    "cubic": bijx.CubicConjugation,
    "affine": bijx.AffineLinear,
    "spline": lambda rngs: bijx.MonotoneRQSpline(8, rngs=rngs),
}


def noise(*shape):
    return jnp.asarray(0.5 * rng.normal(size=shape), jnp.float32)


def their_stack(family, depth):
    make = THEIR_FAMILY[family]
    return bijx.stack_bijections(make, transform=bijx.ScanChain, copies=depth)(rngs) if depth > 1 else make(rngs=rngs)


def ours(layer, x, inverse):
    return layer.inverse(x) if inverse else layer.forward(x)


def theirs(layer, x, inverse):
    return (layer.reverse if inverse else layer.forward)(x, jnp.zeros(len(x)))


def scalar(family, depth):
    """Every point has its own raw parameters, as in a coupling layer."""
    spec, x = StackSpec((family,) * depth), noise(POINTS)
    raw = noise(spec.n_even, POINTS), noise(spec.n_odd, POINTS)
    yield lambda raw, x, inverse: ours(spec.build(*raw), x, inverse), raw, x
    if family in THEIR_FAMILY:
        template = bijx.ModuleReconstructor(their_stack(family, depth))
        raw = noise(POINTS, int(template.params_total_size))
        yield lambda raw, x, inverse: theirs(template.from_params(raw, autovmap=True), x, inverse), raw, x


def their_network(inputs, outputs):
    return bijx.nn.nets.MLP(inputs, outputs, list(HIDDEN), rngs=rngs)


def their_coupling(family, depth):
    template = bijx.ModuleReconstructor(their_stack(family, depth))
    size = int(template.params_total_size)
    network = nnx.Sequential(their_network(DIM // 2, DIM // 2 * size), lambda raw: raw.reshape(len(raw), -1, size))
    return bijx.GeneralCouplingLayer(network, bijx.checker_mask((DIM,), True), template)


def their_network_radial():
    ray = bijx.ModuleReconstructor(bijx.RayTransform(their_stack("rational", 4)))
    return bijx.RadialConditional(ray, their_network(DIM, int(ray.params_total_size)), (DIM,), (DIM,), rngs=rngs)


def whole(layer, peer=None):
    x = noise(POINTS // DIM, layer.dim)
    yield ours, layer, x
    if peer:
        graph, weights, rest = nnx.split(peer(), nnx.Param, ...)
        yield lambda weights, x, inverse: theirs(nnx.merge(graph, weights, rest), x, inverse), weights, x


MASK, FOUR = [True, False] * (DIM // 2), ("rational",) * 4
CASES = {
    **{family: scalar(family, 1) for family in [*THEIR_FAMILY, "mixture"]},
    "logistic mixture": [
        (
            lambda raw, x, i: ours(LogisticMixtureCDF.from_raw(*raw), x, i),
            (noise(6, POINTS), noise(3, POINTS)),
            noise(POINTS),
        )
    ],
    **{f"stack of 8 {family}": scalar(family, 8) for family in ("rational", "sinh", "cubic")},
    "affine coupling": whole(vector.Coupling(MASK, ["affine"]), lambda: their_coupling("affine", 1)),
    "spline coupling": whole(vector.Coupling(MASK, ["spline"]), lambda: their_coupling("spline", 1)),
    "coupling, 4 rational": whole(vector.Coupling(MASK, FOUR), lambda: their_coupling("rational", 4)),
    "radial, 4 rational": whole(
        vector.Radial(DIM, FOUR),
        lambda: bijx.Radial(bijx.RayTransform(their_stack("rational", 4)), (DIM,), (DIM,), rngs),
    ),
    "network radial": whole(vector.NetworkRadial(DIM, FOUR), their_network_radial),
    "Fourier radial": whole(vector.FourierRadial(FOUR, modes=3)),
    "radial coupling": whole(vector.RadialCoupling(MASK, FOUR)),
    "autoregressive": whole(vector.Autoregressive(DIM, FOUR)),
    "Householder": whole(vector.Householder(DIM)),
}


def microseconds(apply, weights, x):
    def loss(weights, x):
        y, log_det = apply(weights, x, False)
        return (y * y).sum() + log_det.sum()

    for function in (lambda w, x: apply(w, x, False), lambda w, x: apply(w, x, True), jax.grad(loss, allow_int=True)):
        leaves, tree = jax.tree.flatten(weights)  # flat, so that walking through modules is not timed
        compiled = jax.jit(lambda leaves, x, f=function, tree=tree: jax.tree.leaves(f(tree.unflatten(leaves), x)))
        yield 1e6 * min(timeit.repeat(lambda c=compiled, w=leaves: jax.block_until_ready(c(w, x)), number=1, repeat=20))


heading("Layer", "Forward, µs", "Inverse, µs", "Gradient, µs")
for name, pair in CASES.items():
    if any(word in name for word in sys.argv[1:] or [""]):
        times = np.array([list(microseconds(*side)) for side in pair]).T
        row(name, *(f"{t[0]:,.0f}" + (f" ({t[1] / t[0]:.1f}×)" if len(t) > 1 else "") for t in times))
