"""One family of bijections in each file. The file's name is the family's, and its `FAMILY` is the class."""

import pkgutil

FAMILY_NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))
"""Known without importing JAX, so that a configuration is checked at once."""
