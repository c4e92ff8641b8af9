"""The moves, and the driver that runs them on all devices. `algorithms` and `results` import no JAX."""
