"""What a user may have meant by a name that we do not know."""

from collections.abc import Sequence
from difflib import SequenceMatcher

_CLOSE = 0.75  # a slip of one letter in four
_ELSEWHERE = {
    "theory.shape": "l lx ly lz lt nx ny nz nt ns size sizes side sides length extent lattice dim dims d ndim volume",
    "theory.lam": "lambda lamda lambda0 lambda_ lam0 lmbda lmbd λ quartic",
    "theory.m2": "mass2 msq m_sq m^2 m² m02 m0sq m_squared mass_squared mass_sq",
    "theory.mu2": "musq mu_sq mu^2 mu² μ2 μ² mu02 mu_squared",
    "theory.kappa": "k κ kap hopping",
    "theory.h": "external_field magnetic_field source",
    "theory.components": "n ncomp n_components nf flavors flavours",
    "theory.boundary": "bc bcs boundaries boundary_conditions",
    "flow.bijection": "family",
    "train.steps": "epochs n_epochs iterations iters n_steps nsteps num_steps",
    "train.learning_rate": "lr",
    "sample.algorithm": "sampler method",
    "sample.draws": "samples nsamples n_samples num_samples nconf nconfigs n_configs configs",
    "sample.chains": "nchains n_chains num_chains replicas",
    "sample.thermalization": "therm ntherm n_therm burn_in burnin warmup warm_up",
    "sample.thin": "thinning skip nskip stride",
}
"""What other codes call our keys."""
_KEY_OF = {word: key for key, words in _ELSEWHERE.items() for word in words.split()}


def nearest(word: str, choices: Sequence[str]) -> str:
    """Return the choice most like the word."""

    def likeness(choice: str) -> tuple[float, int]:
        matcher = SequenceMatcher(None, choice, word)
        return matcher.ratio(), matcher.find_longest_match().size

    return max(choices, key=likeness)


def slip_for(word: str, choices: Sequence[str]) -> str | None:
    """Return the choice of which the word looks like a mistyping, if there is one."""
    guess = nearest(word, choices)
    return guess if SequenceMatcher(None, guess, word).ratio() >= _CLOSE else None


def keys_meant(key: str, keys: Sequence[str]) -> list[str]:
    """Return the dotted keys that an unknown one may stand for: in another section, by another name, or mistyped."""
    section, _, name = key.rpartition(".")
    name = "draws" if key == "sample.steps" else name.removesuffix("_size")
    if name in _KEY_OF and _KEY_OF[name].startswith(section):
        return [_KEY_OF[name]]
    # One letter more or less makes another quantity of a short name: m is not m2, and beta is not batch.
    names = [known.rpartition(".")[2] for known in keys]
    guess = name if name in names else slip_for(name, names) if len(name) > 3 else None
    found = [known for known, last in zip(keys, names, strict=True) if last == guess]
    return [known for known in found if known.startswith(f"{section}.")] or found
