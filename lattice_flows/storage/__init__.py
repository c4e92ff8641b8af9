"""The HDF5 formats. Nothing else touches h5py, and nothing here needs JAX."""

from lattice_flows.storage.ensemble import Ensemble, load_ensemble

__all__ = ["Ensemble", "load_ensemble"]
