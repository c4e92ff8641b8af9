"""Matrix operations that are safe on every device."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


def matmul(left: Array, right: Array) -> Array:
    """Multiply in full float32. A GPU would otherwise use TF32, and `sample` and `log_prob` could round differently."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def eigenvectors(matrices: Float[Array, "stack n n"]) -> Float[Array, "stack n n"]:
    """Return those of symmetric matrices, as columns. Where the solver fails, they are NaN."""

    def solve(matrix: Array) -> Array:
        return jax.lax.linalg.eigh(matrix, symmetrize_input=False)[0]

    if matrices.shape[-1] == 1:
        return jnp.ones_like(matrices)
    # On a CPU, a batched LAPACK call waits for the thread pool that it runs on: one on each core is a deadlock.
    return jax.lax.platform_dependent(matrices, cpu=lambda stack: jax.lax.map(solve, stack), default=solve)
