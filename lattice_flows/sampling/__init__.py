"""Markov chain kernels, and the driver that runs them on all devices."""
