"""Estimates with errors, diagnostics, tables, plots and exports. All NumPy: no JAX backend is started."""
