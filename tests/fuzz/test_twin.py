"""The twin that the reference is computed from has the density that PyMC gives the model."""

from unittest import mock

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.multivariate import mv_normal_to_precision_mv_normal
from pymc.distributions.transforms import CholeskyCovPacked
from pytensor.compile.mode import Mode

from tests.fuzz.runs import TWIN_MODELS, batches, for_random_models


def assert_same_density(draft):
    model = draft.model
    # CAR's density cannot be evaluated without rewrites.
    mode = Mode("py", "fast_run" if "car" in draft.recipe else None)
    values = [model.rvs_to_values[model[name]] for name in draft.free]
    recorded = model.replace_rvs_by_values([model[name] for name in draft.deterministics])
    # PyMC's shortcut for an MvNormal with `tau` is wrong for more than one vector.
    with mock.patch.object(mv_normal_to_precision_mv_normal, "fn", return_value=None):
        outputs = [model.logp(), *recorded]
    function = pm.compile(values, outputs, mode=mode, on_unused_input="ignore")

    errors = []
    for _ in range(2):
        inputs, points, log_jacobian = _random_point(draft, mode)
        logp, *found = function(*inputs)
        errors.append(draft.density(points).value.item() + log_jacobian - logp)
        for value, twin in zip(found, draft.deterministics.values()):
            np.testing.assert_allclose(twin(points)[..., 0], value, 1e-9, 1e-9, strict=True)
    if draft.omits_constant:
        errors = np.diff(errors)
    np.testing.assert_allclose(errors, 0, atol=1e-9 * (1 + abs(logp)), equal_nan=False)


def _random_point(draft, mode):
    inputs, points, log_jacobian = [], {}, 0.0
    for name, free in draft.free.items():
        coordinates = 0.5 * draft.rng.standard_normal((free.dimension, 1))
        if draft.model[name].dtype == "int64":
            coordinates = (coordinates > 0).astype(int)
        value = given = free.spanned(coordinates)[..., 0]
        if free.backward:
            value, log_volume = free.backward(given)
            transform = draft.model.rvs_to_transforms[draft.model[name]]
            if isinstance(transform, CholeskyCovPacked):  # PyMC takes the logs of the diagonal
                given = transform.forward(pt.as_tensor(value)).eval(mode=mode)
                log_volume = transform.log_jac_det(pt.as_tensor(given)).eval(mode=mode)
            log_jacobian += log_volume
        elif free.basis is not None:
            transform = draft.model.rvs_to_transforms[draft.model[name]]
            given = transform.forward(pt.as_tensor(value)).eval(mode=mode)
        elif draft.model[name].ndim != value.ndim:
            # Where whole vectors are missing, PyMC keeps them as rows.
            whole = draft.deterministics[name.removesuffix("_unobserved")]
            given = value.reshape(-1, whole.shape[-1])
        inputs.append(given)
        points[name] = np.asarray(value)[..., None]
    return inputs, points, log_jacobian


@pytest.mark.parametrize("batch", list(batches(TWIN_MODELS)), ids=str)
def test_twin_has_the_density_of_the_model(batch):
    # By default PyTensor stores 2 and 0.5 in narrow types and takes their logarithms in float32.
    with pytensor.config.change_flags(cxx="", cast_policy="numpy+floatX"):
        for_random_models(batch, assert_same_density)
