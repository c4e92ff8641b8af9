"""The keys of a configuration, and their checks. A key left as None is chosen for the lattice and the machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator

from lattice_flows.bijections.families import FAMILY_NAMES
from lattice_flows.config.hints import keys_meant, slip_for
from lattice_flows.config.presets import FROM_SCRATCH
from lattice_flows.sampling.algorithms import ALGORITHMS, DRAWS, Algorithm
from lattice_flows.theory import Theory
from lattice_flows.theory.phi4 import BY_SITE, COUPLINGS, SETTINGS
from lattice_flows.theory.space import BOUNDARIES

MAX_DRAWS = 2 * 10**9  # they are counted in 32 bits


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    if is_site_file(value):
        raise ValueError(f"give a number; only {', '.join(BY_SITE)} can have site values")
    if isinstance(value, str) and not value.isdigit():
        try:
            return float(value)
        except ValueError:
            raise ValueError("give a number, with no separator but a decimal point") from None
    return value


def is_site_file(value: Any) -> bool:
    return isinstance(value, Path) or (isinstance(value, str) and value.lower().endswith(".npy"))


def number_or_sites(value: Any) -> Any:
    """The theory checks a file or an array. A flat list is one of values to scan."""
    is_nested = isinstance(value, list) and bool(value) and all(isinstance(row, list) for row in value)
    if is_site_file(value) or is_nested or isinstance(value, np.ndarray):
        return value
    if isinstance(value, list | tuple | Mapping):
        raise ValueError("give one value, or use `scan` to run several")
    try:
        return float(_number(value))
    except TypeError, ValueError:
        raise ValueError("give a number, with no separator but a decimal point, or a .npy file") from None


def _one_of(*names: str) -> BeforeValidator:
    def checked(value: Any) -> str:
        name = str(value).strip().lower()
        if name not in names:
            guess = slip_for(name, names)
            raise ValueError(f"{f'did you mean {guess}? Choose' if guess else 'choose'} from {', '.join(names)}")
        return name

    return BeforeValidator(checked)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Count = Annotated[int, BeforeValidator(_number)]
FamilyName = Annotated[str, _one_of(*FAMILY_NAMES)]
type ByLevel[T] = Annotated[
    list[T | Annotated[list[T], Field(min_length=2, max_length=2)]], BeforeValidator(_listed), Field(min_length=1)
]
"""Each entry is one number, or a pair for a level's early and late sites."""
Size = Annotated[Count, Field(ge=1, le=256)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _any_case(cls, values: Any) -> Any:
        return lower_keys(values) if isinstance(values, Mapping) else values

    def replace(self, **values: Any) -> Self:
        return self.model_copy(update=values)

    def filled(self, values: Mapping[str, Any]) -> Self:
        """Return a copy in which the keys that are None have these values."""
        return self.model_copy(update={k: v for k, v in values.items() if getattr(self, k, "") is None})

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


NumberOrSites = Annotated[Any, BeforeValidator(number_or_sites)]
_THEORY_FIELDS: dict[str, Any] = {key: ((NumberOrSites if key in BY_SITE else Real) | None, None) for key in COUPLINGS}
_THEORY_FIELDS |= dict.fromkeys(SETTINGS, (Any, None))  # the theory checks these
TheorySettings = create_model("TheorySettings", __base__=Section, shape=list[Count], **_THEORY_FIELDS)


class OwnTheorySettings(Section):
    """Of a user's action, whose further keys are its couplings."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, NumberOrSites] = Field(init=False)

    shape: list[Count]
    name: str | None = None
    components: Count | None = None


class FlowSettings(Section):
    architecture: Annotated[str, _one_of("multiscale", "checkerboard")] | None = None
    bijection: Annotated[list[FamilyName], BeforeValidator(_listed), Field(min_length=1)] | None = None
    depth: Annotated[Count, Field(ge=1, le=64)] | None = None
    symmetric: bool | None = None
    zero_mode: bool | None = None
    zero_mode_position: Annotated[str, _one_of("latent", "field")] | None = None
    wells: bool | None = None
    width: ByLevel[Size] | None = None
    neighbours: ByLevel[Size] | None = None
    far: ByLevel[Annotated[Count, Field(ge=0, le=1024)]] | None = None
    separation: ByLevel[Size] | None = None
    layers: Annotated[Count, Field(ge=2, le=256)] | None = None
    networks: Annotated[Count, Field(ge=1, le=10**4)] | None = None
    final_sites: Annotated[str, _one_of("mean", "weighted", "none")] | None = None
    boundary: Annotated[list[Annotated[str, _one_of(*BOUNDARIES)]], BeforeValidator(_listed)] | None = None
    by_site: bool | None = None
    phases: Annotated[Count, Field(ge=1, le=8)] | None = None


class TrainSettings(Section):
    steps: Annotated[Count, Field(ge=0, le=10**7)] | None = None
    batch: Annotated[Count, Field(ge=2, le=2**20)] | None = None
    learning_rate: Annotated[Real, Field(gt=0)] | None = None
    zero_mode_steps: Annotated[Count, Field(ge=0, le=10**6)] | None = None
    start_from: str | None = None
    ensemble: str | None = None

    @property
    def parent(self) -> str | None:
        """The model to start from, if there is one."""
        return None if self.start_from == FROM_SCRATCH else self.start_from or None


class SampleSettings(Section):
    algorithm: Annotated[str, _one_of("auto", *ALGORITHMS)] = "auto"
    draws: Annotated[Count, Field(ge=1, le=MAX_DRAWS)] = DRAWS
    chains: Annotated[Count, Field(ge=1, le=2**16)] | None = None
    batch: Annotated[Count, Field(ge=1, le=2**24)] | None = None
    thermalization: Annotated[Count, Field(ge=0, le=10**7)] | None = None
    fields: bool = True
    thin: Annotated[Count, Field(ge=1, le=MAX_DRAWS)] | None = None

    @property
    def chosen(self) -> Algorithm | None:
        """The algorithm, or None while it is left to the audit."""
        return ALGORITHMS.get(self.algorithm)

    @property
    def needs_flow(self) -> bool:
        return self.chosen is None or self.chosen.uses_flow


class Settings(Section):
    """All of a configuration but its theory."""

    seed: Annotated[Count, Field(ge=0, lt=2**63)] = 0
    flow: FlowSettings = Field(default_factory=FlowSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    sample: SampleSettings = Field(default_factory=SampleSettings)

    def with_theory(self, theory: Theory) -> dict[str, Any]:
        """Return the whole configuration as plain values."""
        return {"seed": self.seed, "theory": theory.to_dict()} | self.to_dict()

    @classmethod
    def of_stored(cls, config: Mapping[str, Any]) -> Settings:
        return validated(cls, {name: value for name, value in config.items() if name != "theory"})


class Configuration(Settings):
    theory: TheorySettings  # type: ignore[valid-type]


class OwnConfiguration(Settings):
    theory: OwnTheorySettings


SECTIONS: dict[str, type[Section]] = {
    "theory": TheorySettings,
    "flow": FlowSettings,
    "train": TrainSettings,
    "sample": SampleSettings,
}
KEYS = ["seed", *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields)]


def lower_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be typed in any case, but not twice."""
    lowered: dict[str, Any] = {}
    for key, value in values.items():
        if key.lower() in lowered:
            raise ValueError(f"the key {key.lower()} is given twice, in different letter case")
        lowered[key.lower()] = lower_keys(value) if isinstance(value, Mapping) else value
    return lowered


def _hint(key: str, *, is_section: bool) -> str:
    """Name the key that was meant where that is clear, and otherwise list what there is."""
    section = key.rpartition(".")[0]
    meant = [slip_for(key, list(SECTIONS))] if is_section and not section else keys_meant(key, KEYS)
    if any(meant):
        return f"did you mean {' or '.join(map(str, meant))}?"
    if section in SECTIONS:
        return f"[{section}] has {', '.join(SECTIONS[section].model_fields)}"
    return f"there are seed and the sections {', '.join(SECTIONS)}, whose keys are written as in theory.shape"


def validated(kind: type[Any], values: Mapping[str, Any]) -> Any:
    """Return the settings, or raise a ValueError of one line that names the key at fault."""
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key, given = ".".join(part for part in error["loc"][:2] if isinstance(part, str)), error["input"]
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if error["type"] == "extra_forbidden":
        raise ValueError(
            f"{key} is not a key of the configuration; {_hint(key, is_section=isinstance(given, Mapping))}"
        )
    if error["type"] == "missing":
        raise ValueError(f"{key} is missing; the least is a [theory] with shape = [20, 20], m2 = -4.0 and lam = 4.807")
    if error["type"] == "model_type":
        reason = f"it must be a section, [{key}]"
    elif key.startswith("theory.") and isinstance(given, list):
        reason = "give one value, or use `scan` to run several"
    elif key.startswith("flow.") and len(error["loc"]) > 3:
        reason += "; each level takes a whole number, or a pair for its early and late sites"
    elif key == "theory.shape" and error["type"] == "list_type":
        reason = "list the side in each dimension, such as [20, 20]"
    raise ValueError(f"{key} is {given!r}; {reason}" if key else reason)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
