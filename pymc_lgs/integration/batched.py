"""The route that factors the precision for many coefficients at once."""

import numpy as np

from pymc_lgs.factors.elimination import EliminationPlan
from pymc_lgs.factors.levels import LevelFactor
from pymc_lgs.factors.program import Program, program
from pymc_lgs.integration.gradient import add_block_gradient
from pymc_lgs.integration.integrator import Chunk, FastRoute
from pymc_lgs.precision.assembly import Assembly, rounding_error
from pymc_lgs.precision.reduction import Terms, direct_cost
from pymc_lgs.problem.dense_map import DenseMap
from pymc_lgs.problem.parametric import ParametricBlock, forms_of
from pymc_lgs.runtime.arrays import Array


class Batched(FastRoute):
    """Cholesky factorisation of the precision.

    Parameters
    ----------
    terms : Terms
        The part of the problem that is reduced.
    plan : EliminationPlan
        How to factor it.
    direct : list of ParametricBlock
        The rest, which is evaluated densely at each point. It needs a plan without levels.
    """

    def __init__(self, terms: Terms, plan: EliminationPlan, direct: list[ParametricBlock]) -> None:
        self.plan, self.size, self._nodes = plan, plan.size, plan.size + 1
        self._terms = terms
        self._assembly = Assembly(terms, plan.slots, plan.slot_count, self._nodes)
        self._direct = [
            (block, [DenseMap(form, self._nodes) for form in forms_of(block)]) for block in direct
        ]
        dense_rows = sum(block.residual.rows for block in direct)
        self.floats = max(
            self._assembly.floats,
            len(plan.tail) * max(len(plan.tail), dense_rows),
            *(len(level.left) for level in plan.levels),
        )
        # Sparse steps run along the batch, which must be long enough to fill vector registers.
        self.fewest = int(np.clip(2**21 / self.floats, 1, 16 if plan.levels else 2))
        self.cost = plan.cost + self._assembly.cost
        self.cost += sum(direct_cost(block, plan.size) for block in direct)
        self.gradient_cost = 3e-4 * len(direct) + 2 * self.cost
        self.method = f"batched {'sparse' if plan.levels else 'dense'} Cholesky"

    def solve(self, coefficients: Array) -> Chunk:
        """Solve the problem for each row of `coefficients`."""
        factor, magnitudes, _ = self.factor(coefficients)

        def draw(which: Array, rng: np.random.Generator) -> Array:
            return factor.draw(rng.standard_normal((self._nodes, len(which))), which).T

        error = rounding_error(magnitudes, factor.outer_point() ** 2)
        return Chunk(factor.log_normalizer, error, draw)

    def differentiate(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the log normaliser, its estimated error and its gradient for each row."""
        factor, magnitudes, matrices = self.factor(coefficients)
        roots = factor.tail_root()
        moments = factor.second_moments(roots)
        gradients = self._assembly.gradient(coefficients.T, moments).T
        for (block, _), stacks in zip(self._direct, matrices):
            for gradient, point, root, *own in zip(gradients, coefficients, roots, *stacks):
                covariance = root[:, :-1] @ root[:, :-1].T
                add_block_gradient(gradient, block, point, own, covariance.__rmatmul__, root[:, -1])
        return factor.log_normalizer, rounding_error(magnitudes, moments[: self._nodes]), gradients

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        return None if self._direct else program(self._terms, self.plan)

    def factor(self, coefficients: Array) -> tuple[LevelFactor, Array, list[list[Array]]]:
        """Return a chunk's factor, its diagonal's magnitudes and its direct blocks' matrices."""
        values, magnitudes = self._assembly.at(coefficients.T)
        tail, matrices = None, []
        for block, forms in self._direct:
            matrices.append([form.at(coefficients) for form in forms])
            weights = block.weights * coefficients[:, np.atleast_1d(block.coefficient)]
            gram, sizes = _dense_gram(matrices[-1], weights)
            magnitudes += sizes.T
            tail = gram if tail is None else tail + gram
        return LevelFactor(self.plan, values, tail), magnitudes, matrices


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
