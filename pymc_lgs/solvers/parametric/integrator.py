"""What every route for a `Family` offers."""

from abc import ABC, abstractmethod

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.program import Program


class Integrator(ABC):
    """Integrates the latents out of a `Family`, and draws them, for any coefficients.

    Where the problem is not finite or not positive definite, results are NaN. That case neither
    raises nor warns.

    Attributes
    ----------
    cost : float
        Roughly the seconds per row of a large call to `log_normalizer`. It is estimated from the
        structure, so it is the same on every run.
    gradient_cost : float
        Likewise for `gradient`.
    method : str
        The route, in words.
    strained : bool
        Whether rounding, and not size, keeps the reference from a fast route. Costs may then be
        far lower elsewhere.
    """

    cost: float
    gradient_cost: float
    method: str
    strained = False

    @property
    def draw_cost(self) -> float:
        """Roughly the seconds for one draw at new coefficients."""
        return self.cost

    @abstractmethod
    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row of `coefficients`."""

    def estimate(self, coefficients: Array) -> tuple[Array, Array]:
        """Return quick log normalisers, and the rounding error that each may have."""
        return self.log_normalizer(coefficients), np.zeros(len(coefficients))

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        return None

    @abstractmethod
    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        """Return ``repeats[b]`` independent draws of ``z`` for each row ``b``, one draw a row."""

    @abstractmethod
    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normaliser and its gradient for each row of `coefficients`.

        A gradient's element 0, for the coefficient that is always 1, is 0.
        """
