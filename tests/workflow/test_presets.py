"""Every shipped model samples its theory, alone and at the ESS that the manual gives."""

import re
from pathlib import Path

import pytest

import lattice_flows as lf
import truth
from lattice_flows.config.presets import pretrained
from support import assert_agrees

PERFORMANCE = (Path(__file__).parents[2] / "docs" / "performance.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("name", pretrained())
def test_a_shipped_model_samples_its_theory(name):
    model = lf.load_model(name)
    result = lf.analyze(lf.sample(model, draws=16_000, seed=5, progress=False))
    assert (result.diagnostics.algorithm, result.problems) == ("flow", [])
    published = float(re.search(rf"\| `{name}` \|.*?([\d.]+)%", PERFORMANCE)[1]) / 100
    assert 1 - result.diagnostics.ess == pytest.approx(1 - published, rel=0.25, abs=0.004)
    theory = model.theory
    assert_agrees(
        result, truth.reference().get((theory.shape, theory.m2, theory.lam), {}) | {"schwinger_dyson": 1.0}, 0.05
    )
