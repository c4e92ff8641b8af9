"""Exact sampling of lattice φ⁴ theory with normalizing flows.

The names in `__init__.pyi` are imported on first use, so that analysis never waits for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
