"""Join a fast route to the exact solver, which takes the points that the fast one declines."""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.basis import Basis
from pymc_lgs.solvers.parametric.integrator import Integrator
from pymc_lgs.solvers.parametric.program import Program


class Guarded(Integrator):
    """Asks `fast`, which works in `basis`, and asks `exact` wherever the answer is NaN."""

    def __init__(self, fast: Integrator, basis: Basis, exact: Integrator, strained: bool) -> None:
        self.fast, self._basis, self._exact, self.strained = fast, basis, exact, strained
        self._log_jacobian, usual = basis.log_jacobian(), exact if strained else fast
        self.cost, self.gradient_cost, self.method = usual.cost, usual.gradient_cost, usual.method

    @property
    def draw_cost(self) -> float:
        """Roughly the seconds for one draw at new coefficients."""
        return self.cost if self.strained else self.fast.draw_cost

    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row of `coefficients`."""
        result = self.fast.log_normalizer(coefficients) + self._log_jacobian
        if (declined := np.isnan(result)).any():
            result[declined] = self._exact.log_normalizer(coefficients[declined])
        return result

    def estimate(self, coefficients: Array) -> tuple[Array, Array]:
        """Return what the fast route alone gives, and its estimated errors."""
        values, errors = self.fast.estimate(coefficients)
        return values + self._log_jacobian, errors

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        found = self.fast.program()
        return found and found._replace(offset=np.array(self._log_jacobian))

    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        """Return ``repeats[b]`` independent draws of ``z`` for each row ``b``."""
        draws = self._basis.restore(self.fast.draw(coefficients, repeats, rng))
        return redraw_missing(draws, self._exact, coefficients, repeats, rng)

    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normaliser and its gradient for each row of `coefficients`."""
        values, gradients = self.fast.gradient(coefficients)
        values += self._log_jacobian
        if (declined := np.isnan(values)).any():
            values[declined], gradients[declined] = self._exact.gradient(coefficients[declined])
        return values, gradients


def redraw_missing(
    draws: Array, route: Integrator, coefficients: Array, repeats: Array, rng: np.random.Generator
) -> Array:
    """Replace the rows of `draws` that are NaN by draws from `route`, in place."""
    if (missing := np.isnan(draws[:, 0])).any():
        point = np.repeat(np.arange(len(repeats)), repeats)[missing]
        draws[missing] = route.draw(coefficients, np.bincount(point, minlength=len(repeats)), rng)
    return draws
