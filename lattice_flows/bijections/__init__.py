"""Scalar bijections of the real line: the analytic ones of arXiv:2601.10774, splines and mixtures.

The names in `__init__.pyi` are imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
