"""Every example runs, saves its figure and tells the story that it promises."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def quickstart(check, **_):
    assert check.verdict == "agree"


def scalar(systems, **_):
    for system in systems:
        assert system.shrinkage == pytest.approx(1 / (1 + system.snr))


def co2(posterior, withheld, **_):
    signal = posterior["signal"]
    mean, sd = (part.sel(date=withheld.index.values).values for part in (signal.mean, signal.sd))
    assert (np.abs(withheld - mean) < 3 * np.hypot(sd, 0.3)).all()


def tracking(tracks, position, **_):
    misses = {label: np.std(track.mean[:, :2] - position) for label, track in tracks.items()}
    assert misses["fused"] < 0.7 * misses["fixes only"]


def gaussian_process(curve, grid, truth, **_):
    assert (np.abs(curve.mean - truth(grid)) < 3 * curve.sd).all()


def areal_field(error, NOISE, **_):
    assert error < NOISE / 2


def radon(idata, **_):
    for name, simulated in {"mu": 1.5, "upstairs": -0.7, "tau": 0.3, "sigma": 0.75}.items():
        draws = idata.posterior[name]
        assert abs(draws.mean() - simulated) < 3 * draws.std()


def eight_schools(runs, **_):
    in_the_neck = {name: (idata.posterior["tau"] < 0.2).mean() for name, idata in runs.items()}
    assert in_the_neck["pm.sample"] < 0.01 < 0.02 < in_the_neck["lgs.sample"]


def bambi_model(line, grid, **_):
    assert (np.abs(line.mean(("chain", "draw")) - 250 - 10 * grid["day"].values) < 15).all()


QUICK = [quickstart, scalar, co2, tracking, gaussian_process, areal_field, radon, bambi_model]
SLOW = [eight_schools]


@pytest.mark.parametrize(
    "story", [*QUICK, *(pytest.param(story, marks=pytest.mark.slow) for story in SLOW)]
)
def test_example(story, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with plt.rc_context():
        variables = runpy.run_path(str(EXAMPLES / f"{story.__name__}.py"), run_name="__main__")
    plt.close("all")
    assert plt.imread(f"{story.__name__}.png").std() > 0
    story(**variables)


def test_no_example_is_left_out():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {s.__name__ for s in QUICK + SLOW}
