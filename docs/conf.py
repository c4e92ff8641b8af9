"""Sphinx's settings. From the top of a clone:  sphinx-build -W -c docs . site"""

import re

project, copyright = "lattice_flows", "the lattice_flows developers"
root_doc, include_patterns = "docs/index", ["*.md", "docs/*.md", "analysis/*.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc"]
html_theme, html_title = "furo", project

myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebooks hold their outputs; `analysis/run.py` makes them anew
default_role = "literal"  # docstrings mark code with single backticks
autodoc_typehints, autodoc_member_order = "none", "bysource"


def as_plain_text(app, kind, name, member, options, lines):
    """In our docstrings, stars and bars belong to shapes and formulas, and are no markup."""
    lines[:] = [
        re.sub(r"`[^`]*`|([*|])", lambda found: rf"\{found[1]}" if found[1] else found[0], line) for line in lines
    ]


def setup(app):
    app.connect("autodoc-process-docstring", as_plain_text)
