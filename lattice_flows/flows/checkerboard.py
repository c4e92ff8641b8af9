"""The checkerboard flow (Gerdes and Cheng, arXiv:2601.10774):

    white noise ─▶ a learnt scale for each Fourier mode ─▶ even sites given odd ─▶ odd given even ─▶ … ─▶ φ

Each coupling layer has one stencil network and one head. The zero-mode bijection comes first or last.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.bijections import StackSpec
from lattice_flows.device.arrays import read_rows, site_sum
from lattice_flows.device.sizes import SITES_IN_A_PIECE
from lattice_flows.flows import site
from lattice_flows.flows.base import Flow, log_prior
from lattice_flows.flows.conditioner import STENCIL_REACH, Conditioner, Sizes, Start
from lattice_flows.flows.fused.sweep import Sweep
from lattice_flows.flows.fused.taps import Pieces
from lattice_flows.flows.halves import Halves
from lattice_flows.flows.plan import digest
from lattice_flows.flows.spectrum import Spectrum
from lattice_flows.flows.variables import fixed
from lattice_flows.flows.zero_mode import ZeroMode, moved_at
from lattice_flows.kernels.rows import normal
from lattice_flows.records import by_path
from lattice_flows.theory.gaussian import FreeField

_ZERO_MODE_STACK = ("sinh", "sinh", "rational", "rational", "affine")  # it may have to split one peak into two


class Checkerboard(Flow):
    """`halves` come from `halves.plan_halves`. `zero_mode` is that bijection's position, or None for none."""

    def __init__(
        self,
        free: FreeField,
        halves: Halves,
        *,
        layers: int,
        width: int,
        stack: StackSpec,
        symmetric: bool,
        zero_mode: str | None,
        rng: np.random.Generator,
    ) -> None:
        self.shape, self.symmetric, self.scale = free.shape, symmetric, fixed(np.sqrt(free.spectrum.mean()))
        self.plan_digest = digest([halves.sites, halves.stencil])
        self.sites, self.row_of_site = fixed(halves.sites), fixed(halves.row_of_site)
        self.stencil, self.filled = fixed(halves.stencil), fixed(halves.filled)
        self.zero_mode = ZeroMode(zero_mode, _ZERO_MODE_STACK) if zero_mode else None
        self.spectrum = Spectrum(free)

        # The spectrum makes the free field, so every layer starts as the identity.
        reach = 1 / np.maximum((halves.offsets**2).sum(1), 1)
        reach = np.tile(STENCIL_REACH * reach / np.linalg.norm(reach), (layers, 1))
        start = Start(linear=np.zeros_like(reach), spread=np.ones(layers), reach=reach)
        sizes = Sizes(width, bottleneck=(width + 3) // 4, head=width)  # a quarter as wide, rounded up; by trial
        self.conditioner = Conditioner(start, sizes, stack, symmetric=symmetric, heads=layers, rng=rng)

    @property
    def _kind(self) -> str:
        return f"checkerboard {self.conditioner.stack}"

    def _stored_layers(self) -> dict[str, nnx.Variable]:
        return by_path({"layers": self.conditioner.stored(), "spectrum": self.spectrum.log_scale})

    def _sample(self, key: PRNGKeyArray, count: int) -> tuple[Float[Array, "site batch"], Float[Array, " batch"]]:
        z = normal(self.backend, key, (len(self.row_of_site), count), self.scale.dtype)
        x, first = moved_at("latent", self.zero_mode, z)
        x, scaling = self.spectrum.scale(x, inverse=False)
        x, log_det = self._couple(x, inverse=False)
        x, last = moved_at("field", self.zero_mode, x)
        return x * self.scale[...], log_prior(z) - first - scaling - log_det - last

    def _log_prob(self, x: Float[Array, "site batch"]) -> Float[Array, " batch"]:
        x, last = moved_at("field", self.zero_mode, x, inverse=True)
        x, log_det = self._couple(x, inverse=True)
        x, scaling = self.spectrum.scale(x, inverse=True)
        z, first = moved_at("latent", self.zero_mode, x, inverse=True)
        return log_prior(z) + first + scaling + log_det + last

    def _couple(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        """Apply all coupling layers, or undo them; return the fields and the log-determinant."""
        weights = site.SiteWeights(self.conditioner.stencil_weights(), self.conditioner.head_weights())
        parities = np.arange(len(weights.stencil.taps)) % 2  # that each layer moves

        couple = self._fused_layer if self.backend else self._plain_layer

        def layer(carry: tuple[Array, Array, Array], inputs: tuple[site.SiteWeights, Array]) -> tuple[tuple, None]:
            (active, frozen, total), (own_weights, parity) = carry, inputs
            moved, log_det = couple(own_weights, parity, jnp.pad(frozen, ((0, 1), (0, 0))), active, inverse)
            return (frozen, moved, total + log_det), None  # the two change places

        first, last = (parities[-1], 0) if inverse else (0, parities[-1])
        halves = read_rows(x, self.sites[...])
        start = halves[first], halves[1 - first], jnp.zeros_like(x[0], float)
        # Computing the features again is quicker than storing them. A kernel does so by itself.
        recomputed: Any = layer if self.backend else jax.checkpoint(layer, prevent_cse=False)
        (other, moved_last, log_det), _ = jax.lax.scan(recomputed, start, (weights, parities), reverse=inverse)
        even, odd = (other, moved_last) if last else (moved_last, other)
        return read_rows(jnp.concatenate([even, odd]), self.row_of_site[...]), log_det

    def _plain_layer(
        self, weights: site.SiteWeights, parity: Array, frozen: Array, active: Array, inverse: bool
    ) -> tuple[Array, Array]:
        seen = read_rows(frozen, self.stencil[...][parity])
        function = site.move_back if inverse else site.move
        moved, log_slope = function(self.conditioner.stack, weights, seen.reshape(len(seen), -1), active.ravel())
        log_det = site_sum(jnp.where(self.filled[...][parity, :, None], log_slope.reshape(active.shape), 0))
        return moved.reshape(active.shape), log_det

    def _fused_layer(
        self, weights: site.SiteWeights, parity: Array, frozen: Array, active: Array, inverse: bool
    ) -> tuple[Array, Array]:
        """The layer has one network, and its sites are one step."""
        assert self.backend is not None
        count, rows = math.ceil(len(active) / SITES_IN_A_PIECE), len(active)
        padding = (0, -rows % count), (0, 0)
        stencil = jnp.pad(self.stencil[...][parity].T, padding).reshape(count, -1, self.stencil.shape[1])
        filled = jnp.pad(self.filled[...][parity], padding[0]).reshape(count, -1).sum(1, dtype=jnp.int32)
        function = site.move_back if inverse else site.move
        sweep = Sweep(self.backend, self.conditioner.stack, function, function, (count,))
        weights, pieces = (
            jax.tree.map(lambda leaf: leaf[None], weights),
            Pieces(stencil, jnp.zeros_like(filled), filled),
        )
        moved, log_det = sweep(weights, [pieces], frozen, jnp.pad(active, padding))
        return moved[:rows], log_det
