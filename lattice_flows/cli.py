"""The command line: argument parsing only. Modules are imported on demand, so that errors come at once."""

import gc
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from enum import StrEnum
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import typer

from lattice_flows.device.ranks import Ranks, Rendezvous
from lattice_flows.device.start import start_jax, versions

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 1, 2, 75

app = typer.Typer(
    help="Sample lattice phi^4 theory exactly with normalizing flows.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"


Config = Annotated[str, typer.Argument(help="A TOML file, or the name of a preset.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as theory.lam=5.")]
OutFolder = Annotated[Path, typer.Option("--out", help="The folder to work in.")]
SourcePath = Annotated[Path, typer.Argument(help="A run's folder, or an ensemble file.")]
Json = Annotated[bool, typer.Option("--json", help="Print strict JSON.")]
DeviceOption = Annotated[Device, typer.Option(case_sensitive=False, help="With gpu, stop if there is none.")]
Cores = Annotated[int | None, typer.Option(min=1, help="CPU devices; one for each usable core by default.")]
TimeLimit = Annotated[float | None, typer.Option(min=0, help="Save and stop after so many seconds, with status 75.")]
Along = Annotated[str | None, typer.Option(help="The coupling that varies; by default the one with most values.")]
ActionOption = Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="Your own action. This runs the file.")]
ObservableOption = Annotated[
    list[str] | None, typer.Option(metavar="FILE.py:NAME", help="A further observable; repeat it for several.")
]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        found = versions()
        print("lattice_flows", found["lattice_flows"], *([f"(commit {found['commit']})"] if "commit" in found else []))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _own_code(action: str | None, observables: list[str] | None, start: Callable[[], int]) -> Any:
    from lattice_flows.config.own_code import OwnCode

    if action or observables:
        start()  # or the user's file could start JAX, with one core
    return OwnCode.of_options(action, observables or ())


def _stage(stage: Any) -> Callable[..., None]:
    def command(
        config: Config,
        out: OutFolder,
        overrides: Overrides = None,
        as_json: Json = False,
        action: ActionOption = None,
        observable: ObservableOption = None,
        device: DeviceOption = Device.auto,
        cores: Cores = None,
        time_limit: TimeLimit = None,
        distributed: Annotated[bool, typer.Option("--distributed", help="Join the other tasks of this srun.")] = False,
        coordinator: Annotated[str | None, typer.Option(help="HOST:PORT of rank 0, to join without srun.")] = None,
        processes: Annotated[int | None, typer.Option(min=1, help="With --coordinator: how many.")] = None,
        rank: Annotated[int | None, typer.Option(min=0, help="With --coordinator: which one this is.")] = None,
    ) -> None:
        from lattice_flows.workflow import signals
        from lattice_flows.workflow.job import Job

        job, ranks, place = Job(time_limit=time_limit), Ranks(), Rendezvous(coordinator, processes, rank)
        together = distributed or place != Rendezvous()
        if together:  # the library that joins CPU processes writes to stdout, which is for results alone
            sys.stdout = os.fdopen(os.dup(1), "w")
            os.dup2(2, 1)
        start = cache(partial(start_jax, device, cores, partial(ranks.join, place) if together else lambda: None))

        def work() -> Any:
            from lattice_flows.workflow.run import Run

            own = _own_code(action, observable, start)
            return Run(config, overrides or (), out, stage, own).execute(job, start, together=together)

        _show(signals.supervised(work, job, ranks), as_json)

    return command


app.command("run", help="Train, sample and analyze. Run it again to resume or extend.")(_stage("run"))
app.command("train", help="Train only.")(_stage("train"))
app.command("sample", help="Sample with the folder's model.")(_stage("sample"))


@app.command()
def analyze(source: SourcePath, as_json: Json = False) -> None:
    """Print observables with errors, diagnostics and a verdict."""
    from lattice_flows.analysis import summary

    _show(summary.analyze(source), as_json)


@app.command()
def report(
    source: Annotated[Path, typer.Argument(help="A run's folder, an ensemble file, or a scan's folder.")],
    out: Annotated[Path | None, typer.Option(help="By default, beside the source.")] = None,
    figures: Annotated[Path | None, typer.Option(help="A folder that gets each figure as a PDF file.")] = None,
    plot: Annotated[list[str] | None, typer.Option(help="Of a scan: a further quantity, such as chi/L^1.75.")] = None,
    along: Along = None,
) -> None:
    """Write one HTML page with the verdict, the tables and the figures."""
    from lattice_flows.analysis.report import report

    out = out or (source / "report.html" if source.expanduser().is_dir() else source.with_suffix(".html"))
    report(source, out, figures=figures, quantities=plot or (), along=along)
    print(out)


@app.command()
def mass(
    source: SourcePath,
    t_min: Annotated[int | None, typer.Option(help="The first slice; by default, fits from all are averaged.")] = None,
    t_max: Annotated[int | None, typer.Option(help="The last slice; by default the lattice's middle.")] = None,
    part: Annotated[str | None, typer.Option(help="For several components: longitudinal or transverse.")] = None,
    as_json: Json = False,
) -> None:
    """Fit the zero-momentum correlator, and print the mass."""
    from lattice_flows.analysis.mass import fit_mass

    _show(fit_mass(source, t_min=t_min, t_max=t_max, part=part), as_json)


@app.command()
def scaling(
    sources: Annotated[list[Path], typer.Argument(help="A scan's folder, or several runs or ensemble files.")],
    along: Along = None,
    cross: Annotated[list[str] | None, typer.Option(help="A quantity whose curves cross, such as xi/L.")] = None,
    peak: Annotated[list[str] | None, typer.Option(help="A quantity that peaks, such as specific_heat.")] = None,
    omega: Annotated[float | None, typer.Option(min=0.01, help="The leading correction's exponent, if known.")] = None,
    as_json: Json = False,
) -> None:
    """Find crossings and peaks, and fit the critical coupling and the exponents."""
    from lattice_flows.analysis.scaling import is_scan, load_scan
    from lattice_flows.analysis.study import Study

    scan = load_scan(sources[0] if len(sources) == 1 and is_scan(sources[0]) else sources)
    _show(Study.of(scan, along, cross or (), peak or (), omega), as_json)


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="Fields in .npy, .npz or HDF5, which includes JLD2.")],
    out: Annotated[Path, typer.Option(help="The new ensemble file.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The theory's keys.")] = None,
    config: Annotated[str | None, typer.Option(help="A TOML file or a preset that holds the theory.")] = None,
    dataset: Annotated[str | None, typer.Option(help="Which array, if the file has several.")] = None,
    layout: Annotated[str | None, typer.Option(help="The order of its axes, such as draw,chain,lattice.")] = None,
    discard: Annotated[int, typer.Option(min=0, help="Leave out so many draws at the start of each chain.")] = 0,
    as_json: Json = False,
    action: ActionOption = None,
    observable: ObservableOption = None,
    device: DeviceOption = Device.auto,
    cores: Cores = None,
) -> None:
    """Make an ensemble of another program's fields, and check that they belong to the theory."""

    def work(job: Any, start: Callable[[], int]) -> Any:
        from lattice_flows.workflow.importing import Options, import_into

        options = Options(dataset, layout, discard, _own_code(action, observable, start))
        return import_into(out, file, config or {}, overrides or (), options, job, start)

    _study(work, as_json, device, cores, None)


@app.command()
def example(out: Annotated[Path, typer.Option(help="The folder to write into.")] = Path()) -> None:
    """Write example configurations and the scripts for SLURM."""
    from lattice_flows.workflow.examples import write_examples

    print(*write_examples(out), sep="\n")


@app.command()
def info(
    source: Annotated[str | None, typer.Argument(help="A file, a run's folder or a preset.")] = None,
    as_json: Json = False,
) -> None:
    """Say what a model or an ensemble holds. With no argument, list the presets."""
    from lattice_flows.workflow.info import info

    _show(info(source), as_json)


@app.command()
def scan(
    config: Config,
    out: OutFolder,
    overrides: Overrides = None,
    as_json: Json = False,
    action: ActionOption = None,
    observable: ObservableOption = None,
    device: DeviceOption = Device.auto,
    cores: Cores = None,
    time_limit: TimeLimit = None,
    task: Annotated[int, typer.Option(help="In a job array: which share of the points to run, from 0.")] = 0,
    tasks: Annotated[int, typer.Option(help="In a job array: how many shares there are.")] = 1,
) -> None:
    """Run every combination of the couplings and shapes that are given as lists, and write one table."""

    def work(job: Any, start: Callable[[], int]) -> Any:
        from lattice_flows.workflow.scan import Grid

        return Grid(config, overrides or (), out, task, tasks, _own_code(action, observable, start)).execute(job, start)

    _study(work, as_json, device, cores, time_limit)


def _study(
    work: Callable[[Any, Callable[[], int]], Any], as_json: bool, device: Device, cores: int | None, limit: float | None
) -> None:
    """Do work of several runs in one process. It is given the job, and the function that starts JAX."""
    from lattice_flows.workflow import signals
    from lattice_flows.workflow.job import Job

    job, start = Job(time_limit=limit), cache(partial(start_jax, device, cores))
    _show(signals.supervised(partial(work, job, start), job, Ranks()), as_json)


@app.command()
def difference(
    config: Config,
    out: OutFolder,
    minus: Annotated[list[str], typer.Option(help="The other theory: a KEY=VALUE, repeatedly, or a configuration.")],
    overrides: Overrides = None,
    as_json: Json = False,
    action: ActionOption = None,
    device: DeviceOption = Device.auto,
    cores: Cores = None,
    time_limit: TimeLimit = None,
) -> None:
    """Find log Z of one theory minus that of another."""

    def work(job: Any, start: Callable[[], int]) -> Any:
        from lattice_flows.workflow.difference import find_difference

        return find_difference(config, overrides or (), minus, out, _own_code(action, None, start), job, start)

    _study(work, as_json, device, cores, time_limit)


@app.command()
def interface(
    config: Config,
    out: OutFolder,
    overrides: Overrides = None,
    axis: Annotated[int | None, typer.Option(help="Across the interface, from 0; by default a longest one.")] = None,
    as_json: Json = False,
    device: DeviceOption = Device.auto,
    cores: Cores = None,
    time_limit: TimeLimit = None,
) -> None:
    """Find the free energy of an interface, from antiperiodic against periodic boundaries."""

    def work(job: Any, start: Callable[[], int]) -> Any:
        from lattice_flows.workflow.difference import find_interface

        return find_interface(config, overrides or (), axis, out, job, start)

    _study(work, as_json, device, cores, time_limit)


@app.command()
def potential(
    config: Config,
    out: OutFolder,
    overrides: Overrides = None,
    as_json: Json = False,
    device: DeviceOption = Device.auto,
    cores: Cores = None,
    time_limit: TimeLimit = None,
) -> None:
    """Find the constraint effective potential, -log P(M), down to the valley between the peaks."""

    def work(job: Any, start: Callable[[], int]) -> Any:
        from lattice_flows.workflow.potential import find_potential

        return find_potential(config, overrides or (), out, job, start)

    _study(work, as_json, device, cores, time_limit)


@app.command()
def coexistence(
    config: Config,
    out: OutFolder,
    overrides: Overrides = None,
    as_json: Json = False,
    device: DeviceOption = Device.auto,
    cores: Cores = None,
    time_limit: TimeLimit = None,
) -> None:
    """Find the mass at which the ordered and the disordered phase of phi^6 theory coexist."""

    def work(job: Any, start: Callable[[], int]) -> Any:
        from lattice_flows.workflow.coexistence import find_coexistence

        return find_coexistence(config, overrides or (), out, job, start)

    _study(work, as_json, device, cores, time_limit)


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(help="Runs' folders, or ensemble files.")],
    out: Annotated[Path, typer.Option(help="The new ensemble file.")],
    as_json: Json = False,
) -> None:
    """Join ensembles of one theory that were drawn with different seeds."""
    from lattice_flows.workflow.merge import merge

    _show(merge(sources, out), as_json)


@app.command()
def export(source: SourcePath, out: Annotated[Path, typer.Option(help="Ending in .csv, .npz or .json.gz.")]) -> None:
    """Write the series as CSV, as NumPy arrays or as pyerrors' JSON."""
    from lattice_flows.analysis.export import export

    export(source, out)
    print(out)


def _show(result: Any, as_json: bool) -> None:
    if result is not None:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False) if as_json else result)


def main() -> None:
    """Run a command, and turn every expected failure into one line and an exit status."""
    from lattice_flows.workflow.job import Interrupted

    gc.set_threshold(100_000)  # importing and tracing make many objects that all stay alive
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        app()
    except Interrupted as stop:
        _leave(f"{stop}; the same command resumes", EXIT_INTERRUPTED)
    except (ValueError, FileNotFoundError, NotADirectoryError, FileExistsError) as error:
        _leave(f"error: {_message(error)}", EXIT_BAD_INPUT)
    except (OSError, MemoryError, FloatingPointError) as error:
        _leave(f"error: {_message(error)}", EXIT_FAILED)
    except Exception:  # a device's error or a fault of ours, for which the whole story helps
        _leave(traceback.format_exc().rstrip(), EXIT_FAILED)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _leave(message: str, status: int) -> None:
    sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)
    os._exit(status)  # an ordinary exit would wait for a compilation, or for the other processes
