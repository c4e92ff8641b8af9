"""bijx, made importable: version 1.3.2 takes a name from JAX's module of ODE solvers that is no longer there."""

import importlib

import jax
from jax.experimental import ode

ode.api_util = jax.api_util
bijx = importlib.import_module("bijx")
