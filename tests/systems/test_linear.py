import mpmath
import numpy as np
import pytest
from scipy import sparse, stats

import pymc_lgs as lgs
from tests.systems.oracles import (
    assert_close,
    assert_draws_match,
    assert_matches,
    condition,
    condition_precisely,
    precise,
    random_cov,
)

rng = np.random.default_rng(0)
m, W, b, y = (rng.normal(size=shape) for shape in (3, (4, 3), 4, 4))
S, R, LOW_RANK = random_cov(rng, 3), random_cov(rng, 4), random_cov(rng, 3, rank=2)
PRIORS = {
    "scalar": ({"prior_cov": 2}, 2 * np.eye(3)),
    "diagonal": ({"prior_cov": [1, 2, 3]}, np.diag([1.0, 2, 3])),
    "fixed element": ({"prior_cov": [1, 0, 3]}, np.diag([1.0, 0, 3])),
    "matrix": ({"prior_cov": S}, S),
    "sparse matrix": ({"prior_cov": sparse.csc_matrix(S)}, S),
    "singular": ({"prior_cov": LOW_RANK}, LOW_RANK),
    "diagonal precision": ({"prior_precision": [1, 2, 4]}, np.diag([1, 0.5, 0.25])),
    "precision": ({"prior_precision": np.linalg.inv(S)}, S),
    "sparse precision": ({"prior_precision": sparse.csr_array(np.linalg.inv(S))}, S),
}
NOISES = {
    "scalar": ({"noise_cov": 0.5}, 0.5 * np.eye(4)),
    "diagonal": ({"noise_precision": [1, 2, 4, 8]}, np.diag([1, 0.5, 0.25, 0.125])),
    "matrix": ({"noise_cov": R}, R),
    "precision": ({"noise_precision": sparse.coo_array(np.linalg.inv(R))}, R),
}


@pytest.fixture(params=[(p, n) for p in PRIORS for n in NOISES], ids="-".join)
def case(request):
    (prior, cov), (noise, noise_cov) = PRIORS[request.param[0]], NOISES[request.param[1]]
    system = lgs.LinearGaussianSystem(prior_mean=m, weights=W, offset=b, **prior, **noise)
    return system, cov, noise_cov


def test_posterior_and_evidence(case):
    system, cov, noise = case
    answer = condition(m, cov, W, b, noise, y)
    assert_matches(system.posterior(y), answer)
    assert_close(system.log_evidence(y), answer.log_evidence)


def test_joint_marginal_gain_shrinkage_and_snr(case):
    system, cov, noise = case
    marginal = W @ cov @ W.T + noise
    gain = cov @ W.T @ np.linalg.inv(marginal)
    assert_close(system.joint().mean, np.r_[m, W @ m + b])
    assert_close(system.joint().cov, np.block([[cov, cov @ W.T], [W @ cov, marginal]]))
    assert_close(system.marginal().sd, np.sqrt(np.diag(marginal)))
    assert_close(system.marginal().logpdf(y), system.log_evidence(y))
    assert_close(system.gain, gain)
    assert_close(system.shrinkage, np.eye(3) - gain @ W)
    assert_close(system.snr, np.trace(W @ (cov + np.outer(m, m)) @ W.T) / np.trace(noise))
    assert_draws_match(system.joint())


def test_repeated_readings_with_gaps_at_once_and_one_at_a_time(case):
    system, cov, noise = case
    readings = np.random.default_rng(1).normal(size=(6, 4))
    readings[0, 1] = readings[1, 1] = readings[2] = readings[3, [0, 3]] = np.nan
    answer = condition(
        m, cov, np.tile(W, (6, 1)), np.tile(b, 6), np.kron(np.eye(6), noise), readings.ravel()
    )
    assert_matches(system.posterior(readings), answer)
    assert_close(system.log_evidence(readings), answer.log_evidence)
    total = 0.0
    for reading in readings:
        total += system.log_evidence(reading)
        system = system.update(reading)
    assert_matches(system.prior, answer)
    assert_close(total, answer.log_evidence)


def test_scalar_story():
    system = lgs.LinearGaussianSystem(prior_mean=1, prior_cov=4, noise_cov=2)
    posterior = system.posterior([2, 3, 7])
    assert_close(posterior.mean, (1 / 4 + 12 / 2) / (1 / 4 + 3 / 2))
    assert_close(posterior.sd, (1 / 4 + 3 / 2) ** -0.5)
    assert_close(posterior.logpdf(3.0), stats.norm(posterior.mean, posterior.sd).logpdf(3.0))
    assert_close([system.gain, system.shrinkage, system.snr], [4 / 6, 2 / 6, 5 / 2])


def test_tiny_shrinkage_keeps_its_digits():
    assert_close(lgs.LinearGaussianSystem(prior_cov=1e16, noise_cov=1).shrinkage, 1e-16)


def test_a_prior_of_zero_variance_is_not_moved():
    posterior = lgs.LinearGaussianSystem(prior_mean=3, prior_cov=0, noise_cov=1).posterior(5)
    assert (posterior.mean, posterior.sd) == (3, 0)


def test_a_flat_prior_is_identified_row_by_row():
    system = lgs.LinearGaussianSystem(prior_precision=0, weights=W, noise_cov=1)
    with pytest.raises(ValueError, match="improper"):
        system.log_evidence(y)
    for count, (row, value) in enumerate(zip(W, y)):
        if count < 3:
            with pytest.raises(lgs.UnidentifiedError):
                _ = system.prior
        system = system.update(value, weights=row)
    assert_close(system.prior.mean, np.linalg.lstsq(W, y)[0])
    assert_close(system.prior.cov, np.linalg.inv(W.T @ W))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("order", [1, 2])
def test_a_singular_precision_is_an_improper_prior(convert, order):
    differences = np.diff(np.eye(6), order, axis=0)
    penalty, values = differences.T @ differences, np.arange(6.0) ** 2
    system = lgs.LinearGaussianSystem(prior_precision=convert(penalty), noise_cov=1)
    assert_close(system.posterior(values).mean, np.linalg.solve(penalty + np.eye(6), values))
    with pytest.raises(ValueError, match="improper"):
        system.log_evidence(values)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_rounding_does_not_make_a_singular_precision_proper(convert):
    for seed in range(20):
        precision = convert(random_cov(np.random.default_rng(seed), 4, rank=3))
        with pytest.raises(ValueError, match="improper"):
            lgs.LinearGaussianSystem(prior_precision=precision, noise_cov=1).log_evidence(y)


def test_update_takes_a_new_batch():
    first = lgs.LinearGaussianSystem(prior_cov=S, weights=W[:1], offset=b[:1], noise_cov=[2.0])
    with pytest.raises(ValueError, match="noise was given row by row"):
        first.update(y[1:], weights=W[1:], offset=b[1:])
    both = first.update(y[:1]).update(
        y[1:], weights=sparse.csr_array(W[1:]), offset=b[1:], noise_cov=3
    )
    assert_matches(both.prior, condition(np.zeros(3), S, W, b, np.diag([2.0, 3, 3, 3]), y))


def test_a_kernel_prior_needs_no_jitter():
    x = np.linspace(0, 1, 25)
    kernel, values = np.exp(-0.5 * np.subtract.outer(x, x) ** 2), np.sin(3 * x)
    system = lgs.LinearGaussianSystem(prior_cov=kernel, noise_cov=1e-3)
    with mpmath.workdps(50):
        eye = mpmath.eye(25)
        answer = condition_precisely(precise(kernel), eye, eye * 1e-3, precise(values))
    assert_matches(system.posterior(values), answer)
    assert_close(system.log_evidence(values), answer.log_evidence)


def test_diagonals_stay_diagonal():
    size = 200_000
    variances = np.linspace(1, 2, size)
    system = lgs.LinearGaussianSystem(prior_cov=variances, noise_cov=sparse.eye_array(size))
    assert_close(system.posterior(np.ones(size)).sd ** 2, variances / (variances + 1))
    assert_close(system.update(np.ones(size)).marginal().sd ** 2, variances / (variances + 1) + 1)
    with pytest.raises(lgs.TooLargeError):
        _ = system.gain


ASYMMETRIC = S + np.triu(np.ones((3, 3)), 1)
INDEFINITE = np.array([[1.0, 2, 0], [2, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prior_mean": np.zeros(4)}, "`prior_mean` has shape"),
        ({"prior_mean": [0, np.nan, 0]}, "`prior_mean` holds a missing"),
        ({"prior_cov": np.eye(4)}, "`prior_cov` has shape"),
        ({"prior_cov": ASYMMETRIC}, "`prior_cov` is not symmetric"),
        ({"prior_cov": INDEFINITE}, "`prior_cov` is not positive"),
        ({"prior_cov": 1 - np.eye(3)}, "`prior_cov` is not positive"),
        ({"prior_cov": -S}, "`prior_cov` is not positive"),
        ({"prior_cov": [1, -1, 1]}, "`prior_cov` holds a negative"),
        ({"prior_precision": 1}, "exactly one of `prior_cov` and `prior_precision`"),
        ({"prior_cov": None, "prior_precision": sparse.csr_array(INDEFINITE)}, "not positive"),
        ({"prior_cov": None, "prior_precision": sparse.csr_array(ASYMMETRIC)}, "not symmetric"),
        ({"noise_cov": 0}, "`noise_cov` must be positive"),
        ({"noise_cov": np.inf}, "`noise_cov` must be positive"),
        ({"noise_cov": np.ones((4, 4))}, "`noise_cov` is singular"),
        ({"noise_cov": [1, 1]}, "`noise_cov` has shape"),
        ({"noise_cov": None}, "exactly one of `noise_cov`"),
        ({"weights": W * [1, np.nan, 1]}, "`weights` holds a missing"),
        ({"weights": sparse.csr_array(W * np.inf)}, "`weights` holds a missing"),
        ({"weights": W[0]}, "a row or a diagonal"),
        ({"weights": W[None]}, "`weights` has shape"),
        ({"weights": W + 1j}, "`weights` must be an array of real"),
        ({"weights": [[1, 2, 3], [1]]}, "`weights` must be an array of real"),
        ({"offset": np.zeros(3)}, "`offset` has shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        lgs.LinearGaussianSystem(**{"prior_cov": S, "weights": W, "noise_cov": 1} | change)


@pytest.mark.parametrize("bad", [y[:3], 1.0, y * np.inf, np.zeros((4, 2)), list("abcd")])
def test_bad_data_are_named(bad):
    with pytest.raises(ValueError, match="`y`"):
        lgs.LinearGaussianSystem(prior_cov=1, weights=W, noise_cov=1).posterior(bad)
