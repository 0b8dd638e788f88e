"""Each picture is checked by the numbers that it draws."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pymc_lgs as lgs
from pymc_lgs.gaussian import Layout
from tests.validation.synthetic import DenseGaussian, chains_of, tree

MEAN, SD = np.array([3.0, 1.0, 2.0]), np.array([0.5, 1.0, 2.0])
COV = np.outer(SD, SD) * np.array([[1, 0, 0.8], [0, 1, 0], [0.8, 0, 1]])
COORDS = {"site": ["a", "b", "c"]}
EXACT = DenseGaussian(MEAN, COV, Layout((3,), ("site",), COORDS, "effect"))
DRAWS = xr.DataArray(chains_of(EXACT, 0, memory=0), dims=("chain", "draw", "site"), coords=COORDS)
DRAWN = xr.DataTree.from_dict({"posterior": DRAWS.to_dataset(name="effect")})
VAGUE = DenseGaussian(np.zeros(3), 1e4 * np.eye(3))

# The tolerance for draws is four Monte Carlo errors of the widest element's 5% quantile.
both_kinds = pytest.mark.parametrize(
    ("posterior", "tolerance"), [(EXACT, 1e-12), (DRAWN, 0.17)], ids=["exact", "draws"]
)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@both_kinds
def test_prior_posterior_draws_both_densities(posterior, tolerance):
    figure = lgs.plot_prior_posterior(VAGUE, posterior)
    assert [ax.get_title() for ax in figure.axes] == ["effect[a]", "effect[b]", "effect[c]"]
    for ax, mean, sd in zip(figure.axes, MEAN, SD):
        (x, before), (y, after) = (line.get_data() for line in ax.lines)
        np.testing.assert_allclose(before, stats.norm.pdf(x, 0, 100))
        np.testing.assert_allclose(after, stats.norm.pdf(y, mean, sd), atol=tolerance * after.max())
        assert np.ptp(ax.get_xlim()) < 50 * sd


def test_prior_posterior_reads_the_prior_group_and_trims_a_heavy_tail():
    cauchy = np.abs(np.random.default_rng(0).standard_cauchy((4, 2500)))
    both = tree(tau=cauchy / (1 + cauchy))
    both["prior"] = tree(tau=cauchy)["posterior"].to_dataset()
    x, density = lgs.plot_prior_posterior(both, both).axes[0].lines[0].get_data()
    assert 10 < x.max() < 30
    np.testing.assert_allclose(density, stats.halfcauchy.pdf(x), atol=0.08)


def test_a_discrete_variable_is_drawn_as_its_probabilities():
    draws = tree(k=np.tile([3, 4, 4, 6], (2, 1)))
    x, mass = lgs.plot_prior_posterior(draws, draws).axes[0].lines[1].get_data()
    np.testing.assert_allclose(np.interp([2, 3, 4, 5, 6, 7], x, mass), [0, 0.25, 0.5, 0, 0.25, 0])


def test_prior_posterior_says_when_it_leaves_elements_out():
    with pytest.warns(UserWarning, match="2 of 3 elements"):
        assert len(lgs.plot_prior_posterior(VAGUE, EXACT, max_panels=2).axes) == 2


@both_kinds
def test_shrinkage_matches_groups_by_label_and_sorts_them(posterior, tolerance):
    ax = lgs.plot_shrinkage(posterior, unpooled=pd.Series({"c": 9.0, "b": -1.0}), prob=0.9)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["b", "c", "a"]
    unpooled, pooled = (line.get_ydata() for line in ax.lines[-2:])
    np.testing.assert_array_equal(unpooled, [-1, 9, np.nan])
    np.testing.assert_allclose(pooled, MEAN[[1, 2, 0]], atol=tolerance)
    ends = np.array(ax.collections[0].get_segments())[:, :, 1].T
    expected = np.array(stats.norm.interval(0.9, MEAN, SD))[:, [1, 2, 0]]
    np.testing.assert_allclose(ends, expected, atol=tolerance)


@both_kinds
def test_band_follows_the_positions(posterior, tolerance):
    ax = lgs.plot_band(posterior, x=[2, 0, 1], observed=[7, 8, np.nan], prob=0.9)
    readings, mean = (line.get_ydata() for line in ax.lines)
    np.testing.assert_array_equal(readings, [8, np.nan, 7])
    np.testing.assert_allclose(mean, [1, 2, 3], atol=tolerance)
    x, y = ax.collections[0].get_paths()[0].vertices.T
    ends = y[x == 1].min(), y[x == 1].max()
    np.testing.assert_allclose(ends, stats.norm.interval(0.9, 2, 2), atol=tolerance)


@pytest.mark.parametrize("column", ["speed", 1])
def test_band_takes_a_column_along_dates(column):
    coords = {"day": pd.date_range("2020-01-01", periods=3), "state": ["place", "speed"]}
    states = DenseGaussian(np.arange(6), np.eye(6), Layout((3, 2), tuple(coords), coords))
    ax = lgs.plot_band(states, column=column)
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), coords["day"])
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [1, 3, 5])
    assert ax.get_xlabel() == "day"


@both_kinds
def test_an_ellipse_is_a_contour_that_holds_the_stated_mass(posterior, tolerance):
    ax = lgs.plot_ellipses({"prior": VAGUE, "after": posterior}, elements=(2, 0), prob=0.5)
    angles = np.linspace(0, 6, 12)
    outline = ax.patches[1].get_patch_transform().transform(np.c_[np.cos(angles), np.sin(angles)])
    offsets = outline - MEAN[[2, 0]]
    distances = np.sum(offsets @ np.linalg.inv(COV[np.ix_([2, 0], [2, 0])]) * offsets, axis=1)
    np.testing.assert_allclose(distances, -2 * np.log(0.5), atol=tolerance)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("effect[c]", "effect[a]")
    assert ax.get_xlim()[1] > 100


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: lgs.plot_band(EXACT, x=[1, 2]), "`x` has 2 values for 3"),
        (lambda: lgs.plot_band(EXACT, prob=95), "`prob` must lie"),
        (lambda: lgs.plot_band(tree(a=DRAWS.values, b=DRAWS.values)), "among 'a', 'b'"),
        (lambda: lgs.plot_band(tree(a=np.ones((2, 2, 2, 2)))), "a matrix and a `column`"),
        (lambda: lgs.plot_shrinkage(EXACT, unpooled=pd.Series({"d": 1})), "not groups: 'd'"),
        (lambda: lgs.plot_shrinkage(tree(a=np.ones((2, 2))), unpooled=[1]), "vector of groups"),
        (lambda: lgs.plot_ellipses([]), "`stages` is empty"),
        (lambda: lgs.plot_ellipses([EXACT], elements=(0, 3)), "two positions below 3"),
        (lambda: lgs.plot_prior_posterior(DenseGaussian([0], [[1]]), EXACT), "in `prior`"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
