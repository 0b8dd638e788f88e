"""The text, the HTML and the picture of a validation."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import pymc_lgs as lgs
from pymc_lgs.gaussian import Layout
from tests.validation.synthetic import DenseGaussian, normal_chains, tree

NAME = "<b>$x^$"
MEAN = np.array([0, 0, 0, 1.0, 0])


@pytest.fixture(scope="module")
def result():
    claim = DenseGaussian(MEAN, np.eye(5), Layout((5,), ("i",), name=NAME))
    yield lgs.validate(posterior=claim, idata=tree(**{NAME: normal_chains(5, 0)}), random_seed=0)
    plt.close("all")


def test_the_text_leads_with_the_verdict_and_the_largest_difference(result):
    lines = repr(result).splitlines()
    assert lines[0].endswith(": disagree")
    assert lines[5].split()[:2] == [f"{NAME}[3]", "mean"]


def test_names_stay_text_in_html(result):
    missing = lgs.validate(posterior=tree(**{NAME: normal_chains(1, 0)}), idata=tree())
    for html in (result._repr_html_(), missing._repr_html_()):
        assert "&lt;b&gt;" in html
        assert "<b>" not in html


def test_the_picture_overlays_the_exact_density_of_the_worst_element(result):
    figure = result.plot(max_panels=1)
    figure.canvas.draw()
    (ax,) = figure.axes
    assert ax.get_title().startswith(f"{NAME}[3]")
    x, density = ax.lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm.pdf(x, 1))
    x, heights = ax.collections[0].get_paths()[0].vertices.T
    assert abs(np.trapezoid(heights, x)) == pytest.approx(1)


def test_the_picture_selects_variables():
    first, second = (
        tree(a=normal_chains(2, seed), b=np.exp(normal_chains(1, seed + 2)[..., 0]))
        for seed in (0, 1)
    )
    result = lgs.validate(posterior=first, idata=second, random_seed=0)
    assert "would show" in repr(result)
    assert [ax.get_title().split()[0] for ax in result.plot("b").axes] == ["b"]
    with pytest.raises(ValueError, match="not compared: 'c'"):
        result.plot(["a", "c"])


def test_without_a_comparison_the_picture_gives_the_cause():
    result = lgs.validate(posterior=DenseGaussian([0], [[1]]), idata=tree())
    with pytest.raises(ValueError, match="missing from the trace"):
        result.plot()
