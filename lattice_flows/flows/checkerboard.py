"""The checkerboard flow."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.bijections import StackSpec
from lattice_flows.flows import noise
from lattice_flows.flows.base import Flow, log_prior, read_rows
from lattice_flows.flows.conditioner import Conditioner, Sizes, Weights
from lattice_flows.flows.spectrum import Spectrum
from lattice_flows.flows.variables import fixed
from lattice_flows.flows.zero_mode import ZeroMode
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.lattice import coordinates, offsets_by_distance, site_index, site_sum


class Checkerboard(Flow):
    """Coupling layers that move the even sites given the odd ones, then the odd given the even, and so on.

    Each layer has one convolutional network, which sees the `neighbours` nearest sites of the other colour.
    The layers start from Gaussian noise with a learnt spectrum.
    """

    architecture = "checkerboard"

    def __init__(
        self,
        free: FreeField,
        *,
        layers: int,
        neighbours: int,
        width: int,
        stack: StackSpec,
        symmetric: bool,
        zero_mode: str | None,
        rng: np.random.Generator,
    ) -> None:
        self.shape, self.symmetric = free.shape, symmetric
        points, offsets = coordinates(free.shape), offsets_by_distance(free.shape)
        colour = points.sum(1) % 2
        odd_sides = any(side % 2 and side > 1 for side in free.shape)
        # Across an odd side the colours do not alternate, so any offset may reach the other colour.
        offsets = offsets[1 : 2 * neighbours + 1] if odd_sides else offsets[offsets.sum(1) % 2 == 1][:neighbours]
        offsets = offsets if len(offsets) else points[:1]
        # Each colour is an array of `half` rows; a stencil reads the other one, with a row of zeros after it.
        half = (len(points) + 1) // 2 if not odd_sides else int(np.bincount(colour).max())
        sites, real = np.zeros((2, half), int), np.arange(half) < np.bincount(colour, minlength=2)[:, None]
        sites[real] = np.argsort(colour, kind="stable")
        row = np.zeros(len(points), int)
        row[sites[real]] = np.flatnonzero(real)
        near = site_index(points[sites][:, None] + offsets[:, None], free.shape)
        stencil = np.where(colour[near] != np.arange(2)[:, None, None], row[near] % half, half)

        self.scale = fixed(np.sqrt(free.spectrum.mean()))
        self.sites, self.row_of_site = fixed(sites), fixed(row)
        self.stencil, self.real = fixed(stencil), fixed(real)
        self.zero_mode = ZeroMode(zero_mode, ("sinh", "sinh", "rational", "rational", "affine")) if zero_mode else None
        self.spectrum = Spectrum(free)
        reach = 1 / np.maximum((offsets**2).sum(1), 1)
        self.conditioner = Conditioner(
            linear=np.zeros((layers, len(offsets))),
            spread=np.ones(layers),
            reach=np.tile(0.6 * reach / np.linalg.norm(reach), (layers, 1)),
            sizes=Sizes(width, (width + 3) // 4, width),
            stack=stack,
            symmetric=symmetric,
            heads=layers,
            rng=rng,
        )

    def _sample(self, key: PRNGKeyArray, count: int) -> tuple[Float[Array, "site batch"], Float[Array, " batch"]]:
        z = noise.normal(key, (len(self.row_of_site), count), self.scale.dtype)
        x, first = self._move_zero_mode("latent", z)
        x, scaling = self.spectrum.scale(x, inverse=False)
        x, log_det = self._couple(x, inverse=False)
        x, last = self._move_zero_mode("field", x)
        return x, log_prior(z) - first - scaling - log_det - last

    def _log_prob(self, x: Float[Array, "site batch"]) -> Float[Array, " batch"]:
        x, last = self._move_zero_mode("field", x, inverse=True)
        x, log_det = self._couple(x, inverse=True)
        x, scaling = self.spectrum.scale(x, inverse=True)
        z, first = self._move_zero_mode("latent", x, inverse=True)
        return log_prior(z) + first + scaling + log_det + last

    def _couple(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        weights = self.conditioner.own_weights() | self.conditioner.head_weights()
        colours = np.arange(len(weights["taps"])) % 2

        def layer(carry: tuple[Array, Array, Array], inputs: tuple[Weights, Array]) -> tuple[tuple, None]:
            (active, frozen, total), (w, colour) = carry, inputs
            seen = read_rows(jnp.pad(frozen, ((0, 1), (0, 0))), self.stencil[...][colour])
            bijection = self.conditioner.bijection(w, seen.reshape(len(seen), -1))
            moved, log_slope = (bijection.inverse if inverse else bijection.forward)(active.ravel())
            log_det = site_sum(jnp.where(self.real[...][colour, :, None], log_slope.reshape(active.shape), 0))
            return (frozen, moved.reshape(active.shape), total + log_det), None

        first, last = (colours[-1], 0) if inverse else (0, colours[-1])
        halves = read_rows(x, self.sites[...])
        start = halves[first], halves[1 - first], jnp.zeros_like(x[0], float)
        (frozen, moved, log_det), _ = jax.lax.scan(
            jax.checkpoint(layer, prevent_cse=False), start, (weights, colours), reverse=inverse
        )
        return read_rows(jnp.concatenate([frozen, moved] if last else [moved, frozen]), self.row_of_site[...]), log_det
