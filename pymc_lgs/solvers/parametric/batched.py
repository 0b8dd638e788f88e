"""The route that factors the precision for many coefficients at once."""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric import chunks
from pymc_lgs.solvers.parametric.adjoint import add_block_gradient
from pymc_lgs.solvers.parametric.assembly import TOLERANCE, Assembly, rounding_error
from pymc_lgs.solvers.parametric.dense_form import DenseForm
from pymc_lgs.solvers.parametric.elimination import Plan
from pymc_lgs.solvers.parametric.factor import Factor
from pymc_lgs.solvers.parametric.family import FamilyBlock
from pymc_lgs.solvers.parametric.integrator import Integrator
from pymc_lgs.solvers.parametric.reduction import Terms, direct_cost
from pymc_lgs.solvers.parametric.rows import forms_of


class Batched(Integrator):
    """Cholesky factorisation of the precision. Results are NaN where rounding might spoil them.

    Parameters
    ----------
    terms : Terms
        The part of the family that is reduced.
    plan : Plan
        How to factor it.
    slots : ndarray
        The slot of each term in that plan.
    direct : list of FamilyBlock
        The rest, which is evaluated densely at each point. It needs a plan without levels.
    """

    def __init__(self, terms: Terms, plan: Plan, slots: Array, direct: list[FamilyBlock]) -> None:
        self._plan, self._nodes = plan, plan.size + 1
        self._assembly = Assembly(terms, slots, plan.slot_count, self._nodes)
        self._direct = [
            (block, [DenseForm(form, self._nodes) for form in forms_of(block)]) for block in direct
        ]
        dense_rows = sum(block.residual.rows for block in direct)
        self._floats = max(
            self._assembly.floats,
            len(plan.tail) * max(len(plan.tail), dense_rows),
            *(len(level.left) for level in plan.levels),
        )
        # Sparse steps run along the batch, which must be long enough to fill vector registers.
        self._fewest = int(np.clip(2**21 / self._floats, 1, 16 if plan.levels else 2))
        self.cost = plan.cost + self._assembly.cost
        self.cost += sum(direct_cost(block, plan.size) for block in direct)
        self.gradient_cost = 8e-5 + 4e-5 * len(plan.levels) + 3e-4 * len(direct) + 4 * self.cost
        self.method = f"batched {'sparse' if plan.levels else 'dense'} Cholesky"

    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row of `coefficients`."""
        result = np.empty(len(coefficients))

        def work(rows: slice) -> None:
            factor, error = self.factor(coefficients[rows])
            result[rows] = np.where(error < TOLERANCE, factor.log_normalizer, np.nan)

        jobs = chunks.slices(len(result), self._floats, self._fewest)
        chunks.run(work, jobs, self.cost * len(result))
        return result

    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        """Return ``repeats[b]`` independent draws of ``z`` for each row ``b``."""
        result = np.empty((repeats.sum(), self._plan.size))
        used = np.flatnonzero(repeats)
        starts = np.append(0, np.cumsum(repeats[used]))

        def work(rows: slice, rng: np.random.Generator) -> None:
            factor, error = self.factor(coefficients[used[rows]])
            which = np.repeat(np.arange(len(error)), repeats[used[rows]])
            out = result[starts[rows.start] : starts[rows.stop]]
            for part in chunks.slices(len(which), self._nodes, 64):
                noise = rng.standard_normal((self._nodes, part.stop - part.start))
                out[part] = factor.draw(noise, which[part]).T
            out[~(error < TOLERANCE)[which]] = np.nan

        jobs = chunks.slices(len(used), self._floats, self._fewest)
        chunks.fill(work, jobs, self.cost * len(used) + 1e-8 * result.size, rng)
        return result

    def gradient(self, coefficients: Array) -> tuple[float, Array]:
        """Return the log normaliser and its gradient at one vector of coefficients."""
        with np.errstate(all="ignore"), chunks.one_blas_thread():
            factor, magnitudes, matrices = self._factor(coefficients[None])
            mean, covariance = factor.tail_moments()
            moments = factor.second_moments(mean, covariance)
            error = rounding_error(magnitudes[:, 0], moments[: self._nodes])
            if not (error < TOLERANCE and np.isfinite(factor.log_normalizer[0])):
                return np.nan, np.full(len(coefficients), np.nan)
            gradient = self._assembly.gradient(coefficients, moments)
            for (block, _), stacks in zip(self._direct, matrices):
                first = [stack[0] for stack in stacks]
                add_block_gradient(
                    gradient, block, coefficients, first, covariance.__rmatmul__, mean
                )
        gradient[0] = 0.0
        return float(factor.log_normalizer[0]), gradient

    def factor(self, coefficients: Array) -> tuple[Factor, Array]:
        """Factor a chunk, and estimate the error in each log normaliser, or NaN if it has none."""
        factor, magnitudes, _ = self._factor(coefficients)
        error = rounding_error(magnitudes, factor.outer_point() ** 2)
        return factor, np.where(np.isfinite(factor.log_normalizer), error, np.nan)

    def _factor(self, coefficients: Array) -> tuple[Factor, Array, list[list[Array]]]:
        values, magnitudes = self._assembly.at(coefficients.T)
        tail, matrices = None, []
        for block, forms in self._direct:
            matrices.append([form.at(coefficients) for form in forms])
            weights = block.weights * coefficients[:, np.atleast_1d(block.coefficient)]
            gram, sizes = _dense_gram(matrices[-1], weights)
            magnitudes += sizes.T
            tail = gram if tail is None else tail + gram
        return Factor(self._plan, values, tail), magnitudes, matrices


def _dense_gram(matrices: list[Array], weights: Array) -> tuple[Array, Array]:
    """Return each ``M`` of a block, and its diagonal's size before cancellation."""
    left, right = matrices[0], matrices[-1]
    if right is left and (weights >= 0).all():
        # NumPy halves the work when it sees a matrix times its own transpose.
        root = left if (weights == 1).all() else left * np.sqrt(weights)[:, :, None]
        gram = root.mT @ root
        return gram, np.einsum("bii->bi", gram)
    weighted = left * (weights[:, :, None] / 2)
    half = weighted.mT @ right
    return half + half.mT, 2 * np.abs(weighted * right).sum(axis=1)
