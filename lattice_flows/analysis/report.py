"""One self-contained HTML page about an ensemble or a scan, with figures in vector form."""

import base64
import io
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lattice_flows.analysis import display, plots
from lattice_flows.analysis.result import Analysis
from lattice_flows.analysis.scaling import Scan, is_scan, load_scan
from lattice_flows.analysis.source import Source, UntrustedWarning
from lattice_flows.analysis.study import CROSSED, PEAKING, Study, possible
from lattice_flows.analysis.summary import analyze
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.attributes import without_folders
from lattice_flows.storage.layout import FIELDS, HISTORY, ZERO_MODE_MAP
from lattice_flows.theory.lattice import shape_text

_GENERATOR = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="lattice_flows">'
_CREATOR = "lattice_flows report"
_SPELT = str.maketrans({"+": " plus ", "-": " minus ", "*": " times ", "/": " over ", "^": " to "})  # in a file's name
_STYLE = """
body {font: 15px/1.45 system-ui, sans-serif; color: #1f2328; max-width: 75em; margin: 2em auto; padding: 0 1em}
table {border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1em}
td, th {padding: .15em 1em .15em 0; border-bottom: 1px solid #d1d9e0; vertical-align: top}
.plots {display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22em, 100%), 1fr)); gap: 1.5em}
figure {margin: 0} figcaption {font-size: 13px} img {width: 100%}
"""


class _Picture(NamedTuple):
    name: str
    draw: Callable[[Axes], Axes]
    caption: str


def report(
    ensemble: Source | Scan,
    path: str | Path,
    *,
    figures: str | Path | None = None,
    quantities: Sequence[str] = (),
    along: str | None = None,
) -> None:
    """Write the verdict, the tables and the figures of an ensemble or a scan.

    `figures` is a folder that gets each figure as a PDF file too. Of a scan, further `quantities` can be drawn against
    the coupling `along`. An earlier report's files are replaced, but no others.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"a report is an HTML page, so {path} must end in .html")
    if (quantities or along) and not is_scan(ensemble):
        raise ValueError("only a scan has a coupling to plot against; give a scan's folder")
    source: Any = ensemble
    source = source if isinstance(source, Scan) else load_scan(source) if is_scan(source) else load_ensemble(source)
    is_ours = path.is_file() and path.read_bytes().startswith(_GENERATOR.encode())
    with atomic(path, overwrite=is_ours) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore", UntrustedWarning)  # the page says so at its top
        title, top, pictures, bottom = (
            _of_scan(source, quantities, along) if isinstance(source, Scan) else _of_ensemble(source)
        )
        images = "".join(_figure(picture, figures) for picture in pictures)
        page = (
            f'{_GENERATOR}<meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
            f'<style>{_STYLE}</style><h1>{escape(title)}</h1>{top}<div class="plots">{images}</div>{bottom}</html>\n'
        )
        stream.write(page.encode())


def _figure(picture: _Picture, folder: str | Path | None) -> str:
    figure, drawing = Figure(figsize=(4.6, 3.3), layout="constrained"), io.BytesIO()
    title = (ax := picture.draw(figure.subplots())).get_title() or picture.name
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": _CREATOR}):  # journals refuse Type 3 fonts
        figure.savefig(drawing, format="svg", metadata={"Creator": None, "Date": None})
        if folder is not None:
            path = (
                Path(folder).expanduser() / f"{re.sub(r'[^\w.]+', '-', picture.name.translate(_SPELT)).strip('-')}.pdf"
            )
            ax.set_title("")  # a paper's figure has a caption instead
            with atomic(path, overwrite=path.is_file() and _CREATOR.encode() in path.read_bytes()) as stream:
                figure.savefig(stream, format="pdf", metadata={"Creator": _CREATOR, "CreationDate": None})
    image = (
        f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}">'
    )
    return f"<figure>{image}<figcaption>{escape(picture.caption)}</figcaption></figure>"


def _of_ensemble(ensemble: Ensemble) -> tuple[str, str, list[_Picture], str]:
    analysis = analyze(ensemble)
    config = ensemble.attrs.config | {"theory": ensemble.theory.formula}  # which is short, even with site values
    provenance = {
        "config": without_folders(config),
        "versions": ensemble.attrs.versions,
        "devices": ensemble.attrs.devices,
    }
    facts = [[key, json.dumps(value, ensure_ascii=False)] for key, value in provenance.items()]
    pictures = [
        _Picture(name, partial(draw, ensemble), caption) for name, draw, caption in _plots_of(ensemble, analysis)
    ]
    bottom = f"<h2>Provenance</h2>{display.html_table([['attribute', 'value'], *facts])}"
    return f"lattice_flows report: {shape_text(ensemble.shape)}", analysis._repr_html_(), pictures, bottom


def _plots_of(ensemble: Ensemble, analysis: Analysis) -> Iterator[tuple[str, Callable[..., Axes], str]]:
    held = ensemble.shapes
    if f"{HISTORY}/variance" in held:
        yield (
            "training",
            plots.training_curve,
            "The variance of the log-weights as the flow learnt. A perfect flow has 0.",
        )
    for name in ("magnetization", "action_density"):
        yield (
            f"trace {name}",
            partial(plots.trace, name=name),
            "The first draws of three chains. A flat stretch is a run of rejections.",
        )
    yield "histogram", plots.magnetization_histogram, "The distribution of the magnetization M, the mean of a field."
    yield (
        "autocorrelation",
        plots.autocorrelation,
        "The correlation of draws that lie n apart. Independent draws have 0.",
    )
    if analysis.diagnostics.ess > 0:
        caption = "Weights of proposals and of reference chains. Any far to the right are what the flow misses."
        yield "weights", plots.weights, caption
    if not analysis.correlators.reason:
        yield "correlator", plots.correlator, "The correlator of time slices that lie t apart, with errors of 1σ."
        yield (
            "effective mass",
            plots.effective_mass,
            "The mass that each three neighbouring slices give. It levels off at the gap.",
        )
    if not analysis.profiles.reason:
        yield "profile phi2", plots.profile, "The mean of φ² on each site."
        if not ensemble.attrs.symmetric:
            yield "profile phi", partial(plots.profile, name="phi"), "The mean of φ on each site."
    if f"{ZERO_MODE_MAP}/f" in held:
        yield (
            "zero mode",
            plots.zero_mode_map,
            "The map that the flow applies to the zero mode. The dotted line is the identity.",
        )
    for chain in range(min(held[FIELDS][0], 3) if FIELDS in held else 0):
        yield (
            f"field {chain}",
            partial(plots.field, chain=chain),
            "One configuration; above two dimensions, one plane of it.",
        )


def _of_scan(scan: Scan, quantities: Sequence[str], along: str | None) -> tuple[str, str, list[_Picture], str]:
    study, pictures = Study.of(scan, along), []
    for quantity in dict.fromkeys([*possible(scan, [*CROSSED, *PEAKING], along), *quantities]):
        caption = f"{quantity} against {study.along}, to 1σ. Points are single ensembles, and bands join them all."
        pictures.append(_Picture(quantity, partial(scan.plot, quantity, along=along), caption))
    for fixed, fit in study.fits:
        for quantity in () if isinstance(fit, str) else ("binder", "chi"):
            held = "".join(f", {key} = {value}" for key, value in fixed.items())
            caption = f"The collapse of {quantity}{held}. Only corrections to scaling keep the curves apart."
            pictures.append(_Picture(f"collapse {quantity}{held}", partial(fit.plot, quantity), caption))  # type: ignore[union-attr]
    return (
        "lattice_flows report: a scan",
        study._repr_html_(),
        pictures,
        f"<h2>Ensembles</h2>{display.html_table(scan.table())}",
    )
