import numpy as np
import pytest

from lattice_flows import Scan, load_scan
from truth import pull


def synthetic(seed, couplings=np.linspace(-1.4, -1.1, 9)):  # noqa: B008
    """Curves that cross at (−1.27, 0.6), and peak at (−1.27 + 0.8/L, L)."""
    rng, rows = np.random.default_rng(seed), []
    for side in (8, 16):
        for x in couplings.tolist():
            t = (x + 1.27) * side
            row = {"shape": f"{side}x{side}", "volume": side**2, "mu2": x, "g": 1.0, "trusted": True}
            row |= {"binder": 0.6 - 0.1 * np.tanh(t / 3) + 0.002 * rng.normal(), "binder_error": 0.002}
            rows.append(row | {"chi_abs": side / (1 + (t - 0.8) ** 2 / 9) + 0.05 * rng.normal(), "chi_abs_error": 0.05})
    return Scan(rows)


def test_crossings_and_peaks_cover_the_truth():
    pulls = []
    for scan in map(synthetic, range(60)):
        (crossing,), peak = scan.crossings(), scan.peaks()[1]
        assert max(crossing.coupling.error, peak.coupling.error) < 0.02
        found = crossing.coupling, crossing.value, peak.coupling, peak.value
        pulls.append(list(map(pull, found, (-1.27, 0.6, -1.22, 16), strict=False)))
    rms = np.sqrt(np.mean(np.square(pulls), 0))
    assert np.all((rms > 0.5) & (rms < 1.3)), rms


def test_a_feature_outside_the_range_is_unknown():
    scan = synthetic(0, np.linspace(-1.5, -1.35, 5))
    assert all("no single clear one" in feature.coupling.reason for feature in scan.crossings() + scan.peaks())
    assert "trusted couplings" in synthetic(0, np.array([-1.3, -1.2])).crossings()[0].coupling.reason


def test_rows_may_lack_an_observable_or_a_further_term():
    scan = Scan([{"shape": "4", "phi6": 0.5}, {"shape": "4", "h": 0.1}])
    np.testing.assert_equal([scan["phi6"], scan["h"]], [[0.5, np.nan], [0, 0.1]])


def test_untrusted_points_are_left_out_and_the_table_survives_a_file(tmp_path):
    scan = synthetic(0)
    scan.rows[4] |= {"binder": 0.1, "trusted": False}
    scan.save(tmp_path / "scan.csv")
    loaded = load_scan(tmp_path)
    assert loaded.rows == scan.rows
    assert abs(pull(loaded.crossings()[0].coupling, -1.27)) < 4
    assert len(loaded.plot().containers) == 2
    with pytest.raises(ValueError, match="does not vary g"):
        loaded.crossings(along="g")
