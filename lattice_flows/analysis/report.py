"""One self-contained HTML page about an ensemble."""

import base64
import io
import json
import warnings
from collections.abc import Callable
from functools import partial
from html import escape
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lattice_flows.analysis import display, plots
from lattice_flows.analysis.source import Source, UntrustedWarning
from lattice_flows.analysis.summary import analyze
from lattice_flows.storage import load_ensemble
from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.attributes import without_folders
from lattice_flows.storage.layout import FIELDS, HISTORY, ZERO_MODE_MAP
from lattice_flows.theory.lattice import shape_text

_GENERATOR = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="lattice_flows">'
_STYLE = """
body {font: 15px/1.45 system-ui, sans-serif; color: #1f2328; max-width: 75em; margin: 2em auto; padding: 0 1em}
table {border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1em}
td, th {padding: .15em 1em .15em 0; border-bottom: 1px solid #d1d9e0; vertical-align: top}
.plots {display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22em, 100%), 1fr)); gap: 1em}
img {width: 100%}
"""


def report(ensemble: Source, path: str | Path) -> None:
    """Write the verdict, the tables and the plots. An earlier report at `path` is replaced, but no other file."""
    path, ensemble = Path(path).expanduser(), load_ensemble(ensemble)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"a report is an HTML page, so {path} must end in .html")
    ours = path.is_file() and path.read_bytes().startswith(_GENERATOR.encode())
    with atomic(path, overwrite=ours) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore", UntrustedWarning)  # the page says so at its top
        analysis, held = analyze(ensemble), ensemble.shapes
        with_fields = held[FIELDS][0] if FIELDS in held else 0
        drawn: dict[Callable[..., Axes], bool] = {
            plots.training_curve: f"{HISTORY}/variance" in held,
            plots.trace: True,
            partial(plots.trace, name="action_density"): True,
            plots.magnetization_histogram: True,
            plots.autocorrelation: True,
            plots.weights: analysis.diagnostics.ess > 0,
            plots.correlator: not analysis.correlators.reason,
            plots.effective_mass: not analysis.correlators.reason,
            plots.profile: not analysis.profiles.reason,
            partial(plots.profile, name="phi"): not (analysis.profiles.reason or ensemble.attrs.symmetric),
            plots.zero_mode_map: f"{ZERO_MODE_MAP}/f" in held,
        }
        drawn |= {partial(plots.field, chain=chain): chain < with_fields for chain in range(3)}
        images = "".join(_image(partial(plot, ensemble)) for plot, possible in drawn.items() if possible)
        config = ensemble.attrs.config | {"theory": ensemble.theory.formula}  # which is short, even with site values
        provenance = {"config": without_folders(config), "versions": ensemble.attrs.versions}
        provenance |= {"devices": ensemble.attrs.devices}
        facts = [[key, json.dumps(value, ensure_ascii=False)] for key, value in provenance.items()]
        title = escape(f"lattice_flows report: {shape_text(ensemble.shape)}")
        page = (
            f'{_GENERATOR}<meta name="viewport" content="width=device-width"><title>{title}</title>'
            f'<style>{_STYLE}</style><h1>{title}</h1>{analysis._repr_html_()}<div class="plots">{images}</div>'
            f"<h2>Provenance</h2>{display.html_table([['attribute', 'value'], *facts])}</html>\n"
        )
        stream.write(page.encode())


def _image(plot: Callable[[Axes], Axes]) -> str:
    figure, picture = Figure(figsize=(4.6, 3.3), layout="constrained"), io.BytesIO()
    title = plot(figure.subplots()).get_title()
    figure.savefig(picture, format="png", dpi=150, metadata={"Software": None})
    return f'<img alt="{escape(title)}" src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">'
