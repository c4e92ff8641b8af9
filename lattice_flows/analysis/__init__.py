"""Estimates with errors, diagnostics, tables, plots and exports. All NumPy: no JAX backend is started."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["plots"])  # matplotlib is slow to import
