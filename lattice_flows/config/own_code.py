"""A user's own action and observables. Only a command's options and Python's arguments lead here, and no file does."""

import inspect
import runpy
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from lattice_flows.config.hints import nearest
from lattice_flows.theory import CustomAction
from lattice_flows.theory.custom import OWN_KEYS

Function = Callable[..., Any]


class OwnCode(NamedTuple):
    """Each function takes one field, and as keywords whichever couplings it names."""

    action: Function | None = None
    observables: Mapping[str, Function] = {}

    @classmethod
    def of_options(cls, action: str | None, observables: Iterable[str]) -> OwnCode:
        """Run the files that these name, each as FILE.py:NAME."""
        functions: dict[str, Function] = {}
        for text in dict.fromkeys(observables):
            if (name := text.rpartition(":")[2]) in functions:
                raise ValueError(f"--observable names two functions {name}; rename one")
            functions[name] = _function("--observable", text)
        return cls(_function("--action", action) if action else None, functions)


NO_OWN_CODE = OwnCode()


def _function(option: str, text: str) -> Function:
    file, _, name = text.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"{option} is {text!r}; name a file and a function in it, as in my_theory.py:action")
    if not (path := Path(file).expanduser()).is_file():
        raise FileNotFoundError(f"{option}: there is no file {path}")
    functions = {key: value for key, value in _names_in(path.resolve()).items() if callable(value)}
    if name not in functions:
        hint = f"; the nearest name is {nearest(name, list(functions))}" if functions else ""
        raise ValueError(f"{option}: {path} defines no function {name}{hint}")
    return functions[name]


@cache
def _names_in(path: Path) -> dict[str, Any]:
    return runpy.run_path(str(path), run_name=f"own_{path.stem}")


def _keywords(function: Function) -> list[inspect.Parameter]:
    """Return a function's parameters after the field."""
    return list(inspect.signature(function).parameters.values())[1:]


def _named(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    return [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def own_theory(function: Function, keys: Mapping[str, Any]) -> CustomAction:
    """Return the theory of a function, at the couplings of a [theory], whose keys are in lower case."""
    parameters = _keywords(function)
    named = {p.name.lower(): p for p in _named(parameters)}
    name = str(keys.get("name") or getattr(function, "__name__", "action"))
    if alike := [p.name for p in parameters if named.get(p.name.lower(), p) is not p]:
        raise ValueError(f"{name} has two couplings that are {alike[0]} but for letter case, which keys do not have")
    given = {key: value for key, value in keys.items() if key not in OWN_KEYS}
    if (unused := given.keys() - named.keys()) and not any(p.kind == p.VAR_KEYWORD for p in parameters):
        raise ValueError(f"theory.{unused.pop()} is given, but {name} takes {', '.join(named) or 'only the field'}")
    if missing := [key for key, p in named.items() if key not in given and p.default is p.empty]:
        raise ValueError(f"theory.{missing[0]} is missing, and {name} needs it")
    defaults = {key: p.default for key, p in named.items() if isinstance(p.default, float)}

    def action(phi: Any, **couplings: Any) -> Any:
        return function(phi, **{named[key].name if key in named else key: value for key, value in couplings.items()})

    values = dict(sorted((defaults | given).items()))
    return CustomAction(keys["shape"], action, name, parameters=values, components=keys.get("components", 1))


def with_couplings(name: str, function: Function, values: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Return an observable as a function of the field alone."""
    try:
        parameters = _named(_keywords(function))
    except ValueError:  # a compiled function may have no signature
        return function
    by_name = {key.lower(): value for key, value in values.items()}
    if missing := [p.name for p in parameters if p.default is p.empty and p.name.lower() not in by_name]:
        raise ValueError(f"the observable {name!r} needs {missing[0]}, which is no coupling of the theory")
    couplings = {p.name: by_name[p.name.lower()] for p in parameters if p.name.lower() in by_name}
    return partial(function, **couplings) if couplings else function
