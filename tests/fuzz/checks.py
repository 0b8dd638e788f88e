"""Hold the library's answer for a draft against the reference."""

import numpy as np

import pymc_lgs as lgs
from pymc_lgs.analysis.partition import examine
from tests.fuzz.reference import Reference
from tests.splitting import marginal_of

_EPS = np.finfo(float).eps
# Every model is of order one, so terms that cancel exactly leave rounding at about this scale.
_SMALLEST_MAGNITUDE = 1e-4
_LARGEST_COVARIANCE = 320


def check(draft, twisted):
    """Raise if the library is wrong or refuses without cause; else return its verdict."""
    if twisted:
        kind = examine(draft.model, whole=True)[0].kind  # the reference has every variable
    else:
        kind = "conditional" if draft.hyperparameters else "exact"
    if kind == "exact":
        _check_posterior(draft, twisted)
    elif kind == "conditional":
        _check_marginal(draft, twisted)
    return kind


def _assert_close(found, expected, magnitude, reference, what):
    tolerance = 1e-9 + 10 * _EPS * reference.condition
    error = np.max(abs(np.reshape(found, np.shape(expected)) - expected) / magnitude)
    assert error <= tolerance, f"{what} is off by {error:.2g}, more than {tolerance:.2g}"


def _check_posterior(draft, twisted):
    post, names = lgs.posterior(draft.model), list(draft.free)
    assert sorted(post.names) == sorted(names)
    reference = Reference(draft, names, {})
    magnitude = 1 + reference.log_magnitude
    _assert_close(post.log_normalizer, reference.log_normalizer, magnitude, reference, "normalizer")

    values = {name: reference.points[name] for name in names}
    joint = np.concatenate([value.reshape(-1, value.shape[-1]) for value in values.values()])
    _check_gaussian(post.joint(*names), joint, reference, "the joint")
    for name, twin in draft.deterministics.items():
        if name in post:
            values[name] = twin(reference.points)
            assert post[name].mean.shape == twin.shape
        else:
            assert twisted or name in draft.nonlinear, f"{name} is affine but was refused"
    for name, value in values.items():
        _check_gaussian(post[name], value, reference, name)


def _check_gaussian(gaussian, values, reference, name):
    mean, loading, mean_magnitude, sd_magnitude = reference.moments(values)
    mean_magnitude, sd_magnitude = (m + _SMALLEST_MAGNITUDE for m in (mean_magnitude, sd_magnitude))
    cross = loading @ reference.cov
    _assert_close(np.asarray(gaussian.mean), mean, mean_magnitude, reference, f"mean of {name}")
    found, variances = np.asarray(gaussian.sd) ** 2, (cross * loading).sum(axis=1)
    _assert_close(found, variances, sd_magnitude**2, reference, f"variance of {name}")
    if len(mean) <= _LARGEST_COVARIANCE:
        magnitude = np.outer(sd_magnitude, sd_magnitude)
        _assert_close(gaussian.cov, cross @ loading.T, magnitude, reference, f"cov of {name}")


def _check_marginal(draft, twisted):
    marginal = marginal_of(draft.model)
    conditional = marginal.split
    declared = {name for name, _ in draft.hyperparameters}
    if not twisted:
        refused = set(draft.free) - declared - set(conditional.gaussian)
        assert not refused, f"{refused} are Gaussian but were refused"

    thetas = 0.5 * draft.rng.standard_normal((2, len(conditional.start)))
    thetas = np.where(conditional.discrete, thetas > -0.2, thetas)
    references, expected = [], []
    for theta in thetas:
        given, log_jacobian = _values_at(theta, conditional, draft)
        references.append(Reference(draft, conditional.gaussian, given))
        expected.append(references[-1].log_normalizer + log_jacobian)
    found, expected = marginal.log_density(thetas), np.array(expected)
    if draft.omits_constant:
        found, expected = np.diff(found), np.diff(expected)
    magnitude = 1 + max(reference.log_magnitude for reference in references)
    worst = max(references, key=lambda reference: reference.condition)
    _assert_close(found, expected, magnitude, worst, "the marginal density")


def _values_at(theta, conditional, draft):
    """Return the variables that `theta` stands for, and the log Jacobian of that map."""
    values, log_jacobian, start = {}, 0.0, 0
    for variable in conditional.hyperparameters:
        name, size = variable.rv.name, variable.input.size
        free, own = draft.free[name], theta[start : start + size]
        if free.backward:
            value, log_volume = free.backward(own)
        elif variable.value.inputs[0] is variable.input:
            value, log_volume = own, 0.0
        else:
            # The library is free to choose affine coordinates, so only it can say what they mean.
            steps = theta + np.vstack([np.zeros(len(theta)), np.eye(size, len(theta), start)])
            [batch] = conditional.plan([variable.value])(*conditional.unpack(steps))
            value, edges = batch[0], (batch[1:] - batch[0]).reshape(size, -1)
            log_volume = np.linalg.slogdet(edges @ edges.T)[1] / 2
        values[name] = value.reshape(free.shape)
        log_jacobian += log_volume
        start += size
    return values, log_jacobian
