"""Exact posteriors from the gradient and Hessian of PyMC's own log density.

Nothing here imports the library. PyTensor keeps constants such as 2 or 0.5 in narrow types and
takes their logarithms in float32, so models meant for this oracle use scales such as 1.3.
"""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

PYTHON = Mode(linker="py", optimizer="fast_compile")


@dataclass
class Reference:
    mean: dict
    cov: dict
    joint_cov: np.ndarray
    log_normalizer: float


class Oracle:
    """Integrates the variables in `gaussian`, with the others' value variables held fixed."""

    def __init__(self, model, gaussian=None, deterministics=(), mode=PYTHON):
        self.gaussian = [rv.name for rv in model.free_RVs] if gaussian is None else gaussian
        self.names = [*self.gaussian, *deterministics]
        values = {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}
        self.fixed = [name for name in values if name not in self.gaussian]
        latents = [values[name] for name in self.gaussian]
        inputs = [*latents, *(values[name] for name in self.fixed)]
        with pytensor.config.change_flags(cxx=""):
            logp = model.logp()
            outputs = model.replace_rvs_by_values([model[name] for name in self.names])
            gradient = pt.grad(logp, latents, disconnected_inputs="ignore")
            self.function = pm.compile(
                inputs, [logp, *gradient, *outputs], mode=mode, on_unused_input="ignore"
            )
            with pytensor.config.change_flags(mode=mode):
                shapes = model.eval_rv_shapes()
        self.shapes = [shapes[value.name] for value in latents]

    def __call__(self, **fixed):
        sizes = [int(np.prod(shape)) for shape in self.shapes]

        def at(point):
            parts = np.split(point, np.cumsum(sizes)[:-1])
            latents = [part.reshape(shape) for part, shape in zip(parts, self.shapes)]
            logp, *rest = self.function(*latents, *(fixed[name] for name in self.fixed))
            flat = [np.ravel(value) for value in rest]
            return logp, np.concatenate(flat[: len(sizes)]), flat[len(sizes) :]

        _, gradient, origin = at(np.zeros(sum(sizes)))
        steps = [at(unit) for unit in np.eye(sum(sizes))]
        precision = np.array([gradient - step[1] for step in steps])
        cov = np.linalg.inv(precision)
        peak, _, means = at(cov @ gradient)
        maps = [np.array([s[2][k] - origin[k] for s in steps]).T for k in range(len(origin))]
        joint = np.vstack(maps[: len(sizes)])
        return Reference(
            dict(zip(self.names, means)),
            {name: matrix @ cov @ matrix.T for name, matrix in zip(self.names, maps)},
            joint @ cov @ joint.T,
            float(peak - 0.5 * np.linalg.slogdet(precision / (2 * np.pi))[1]),
        )


def assert_matches(post, model, tolerance=1e-9, **options):
    """Compare means, sds, covariances and the normaliser, of Deterministics too."""
    oracle = Oracle(model, deterministics=[d.name for d in model.deterministics], **options)
    reference, close = oracle(), {"rtol": tolerance, "atol": tolerance}
    for name, mean in reference.mean.items():
        variances = np.diag(reference.cov[name])
        np.testing.assert_allclose(post[name].mean.values.ravel(), mean, err_msg=name, **close)
        np.testing.assert_allclose(post[name].sd.values.ravel() ** 2, variances, **close)
        np.testing.assert_allclose(post[name].cov, reference.cov[name], err_msg=name, **close)
    np.testing.assert_allclose(post.joint(*oracle.gaussian).cov, reference.joint_cov, **close)
    np.testing.assert_allclose(post.log_normalizer, reference.log_normalizer, **close)
