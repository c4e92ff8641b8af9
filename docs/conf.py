"""Sphinx's settings. From the top of a clone:  sphinx-build -W -c docs . site"""

project, copyright = "lattice_flows", "the lattice_flows developers"
root_doc, include_patterns = "docs/index", ["*.md", "docs/*.md", "analysis/*.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc"]
html_theme, html_title = "furo", project

myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebooks hold their outputs; `analysis/run.py` makes them anew
default_role = "literal"  # docstrings mark code with single backticks
autodoc_typehints, autodoc_member_order = "none", "bysource"
