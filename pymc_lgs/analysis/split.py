"""A model as a Gaussian problem in its latents, given its remaining variables."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.analysis.extract.extraction import Extraction
from pymc_lgs.analysis.support import excluded, has_fragile_branch, is_finite, not_finite
from pymc_lgs.graph import ops
from pymc_lgs.graph.degree import parents
from pymc_lgs.graph.elementwise import elementwise
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import FLOAT, Node, literal, ordered
from pymc_lgs.graph.scan import Loop, vectorize
from pymc_lgs.model.traced import Term, TracedModel, starting_point
from pymc_lgs.problem.parametric import ParametricMap
from pymc_lgs.runtime.arrays import Array

_VERIFY_BELOW = 50_000
_TURN = 2 * np.pi


class Periods:
    """Any period serves, but one that ends inside a mode cuts that mode in two.

    `angles` marks the coordinates that are angles. Each begins with the period from -pi to pi.
    """

    def __init__(self, angles: Array) -> None:
        self.angles = angles
        self._starts = np.full(angles.sum(), -np.pi)

    def contain(self, points: Array) -> Array:
        """Return whether all the angles of each row lie in their periods."""
        return (abs(points[:, self.angles] - self._starts - np.pi) <= np.pi).all(axis=1)

    def wrapped(self, points: Array) -> Array:
        """Return the points with their angles moved into the periods by whole turns."""
        points = np.array(points, float)
        points[..., self.angles] = self._starts + (points[..., self.angles] - self._starts) % _TURN
        return points

    def avoid(self, points: Array) -> None:
        """End each period in the middle of the widest gap between the rows' angles."""
        angles = np.sort(points[:, self.angles] % _TURN, axis=0)
        gaps = np.diff(angles, axis=0, append=angles[:1] + _TURN)
        middles = np.take_along_axis(angles + gaps / 2, gaps.argmax(axis=0)[None], axis=0)[0]
        self._starts = middles % _TURN - _TURN


class SplitModel:
    """The split of a log density into a Gaussian problem and a function of the hyperparameters.

    ``theta`` is the unconstrained coordinates of the remaining variables, end to end. Methods take
    a batch of them, one in each row. `gaussian` names the variables in which the density is
    quadratic, and `terms` is a part of it to use in place of the whole.

    `latents` are those variables, and `hyperparameters` the others. `problem` holds the terms that
    involve a latent. `rest` is the sum of the others: minus infinity where any term's check fails.
    """

    def __init__(
        self,
        traced: TracedModel,
        gaussian: Sequence[str],
        terms: Sequence[Term] | None = None,
        outputs: Sequence[Node] = (),
        imply: bool = True,
        join_starts: bool = True,
    ) -> None:
        self.traced, self.gaussian = traced, list(gaussian)
        self.terms = traced.terms if terms is None else terms
        self.latents = [traced.variables[name] for name in gaussian]
        chosen = set(gaussian)
        self.hyperparameters = [v for name, v in traced.variables.items() if name not in chosen]
        self.latent_bits = sum(v.input.sources for v in self.latents)

        self._quadratic = [t.node for t in self.terms if t.node.sources & self.latent_bits]
        try:
            with np.errstate(all="ignore"):
                self.extraction = Extraction(
                    self._quadratic, [v.input for v in self.latents], outputs, imply, join_starts
                )
        except FloatingPointError:
            raise self.not_finite() from None
        self.problem = self.extraction.problem
        self.coefficient_nodes = list(self.extraction.table.nodes)

        self._below = ordered(self._quadratic, lambda n: parents(n) if n.sources else ())
        self.conditions = self._conditions()
        if self._fragile:  # only a branch not taken can make a coefficient infinite or NaN
            nodes = self.coefficient_nodes
            self.coefficient_nodes = [ops.combine(ps.switch, is_finite(n), n, 0.0) for n in nodes]
        others = [ops.reduced(t.node) for t in self.terms if not t.node.sources & self.latent_bits]
        # Off one variable's support the density is zero, even if other terms are then NaN.
        supported = [ops.compare(ps.neq, node, -np.inf) for node in others if node.sources]
        self.rest = ops.checked(total(others), "", -np.inf, *self.conditions, *supported)
        self.evaluation = self.plan([self.rest, *self.coefficient_nodes])

    def _conditions(self) -> list[Node]:
        """Return what must be true for the terms with latents to have a density."""
        below, bits = self._below, self.latent_bits
        if self._fragile:
            plain = [node for node in self._quadratic if node not in self._fragile]
            below = ordered(plain, lambda n: parents(n) if n.sources & bits else ())
        checks = [n for n in below if isinstance(n.op, ops.Check) and n.sources & bits]
        conditions = [self.extraction.table.condition(c) for n in checks for c in n.inputs[1:]]
        return [*conditions, *map(is_finite, self._fragile.values())]

    @cached_property
    def _fragile(self) -> dict[Node, Node]:
        """The terms with a branch that can fail, and each of them at arbitrary nonzero latents."""
        if not any(n.operation == "switch" and n.inputs[0].sources for n in self._below):
            return {}
        terms = [n for n in self._quadratic if has_fragile_branch(n, self.latent_bits)]
        latents = [variable.input for variable in self.latents]
        values = {n: literal(np.cos(np.arange(n.size) + 1.0).reshape(1, *n.shape)) for n in latents}
        return dict(zip(terms, vectorize(terms, values, 1)))

    @cached_property
    def start(self) -> Array:
        """A value of ``theta`` at the centre of the prior."""
        return starting_point(self.traced, self.hyperparameters)

    @cached_property
    def periods(self) -> Periods:
        """Where the angles in ``theta`` have their density."""
        variables = self.hyperparameters
        marks = np.repeat([v.is_periodic for v in variables], [v.input.size for v in variables])
        return Periods(marks.astype(bool))

    @property
    def discrete(self) -> Array:
        """Which coordinates of ``theta`` are integers."""
        inputs = [v.input for v in self.hyperparameters]
        return np.repeat([n.dtype != FLOAT for n in inputs], [n.size for n in inputs]).astype(bool)

    def plan(self, outputs: Sequence[Node]) -> Evaluator:
        """Return a plan from what `unpack` returns to nodes that are free of latents."""
        return Evaluator(outputs, [v.input for v in self.hyperparameters])

    def at_zero_latents(self, outputs: Sequence[Node]) -> Callable[[Array], list[Array]]:
        """Return a function from ``theta`` to a batch for each node, with the latents at zero."""
        plan = Evaluator(outputs, [v.input for v in (*self.hyperparameters, *self.latents)])
        zeros = [np.broadcast_to(0.0, (1, *v.input.shape)) for v in self.latents]
        return lambda theta: plan(*self.unpack(theta), *zeros)

    def unpack(self, theta: Array) -> list[Array]:
        """Return a batch for each hyperparameter's input."""
        return unpacked(theta, [v.input for v in self.hyperparameters])

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        """Return `rest` as `settled` leaves it, and the problem's coefficients.

        An angle has a density on one period only, so that it has one integral and no copies.
        """
        rest, *parts = self.evaluation(*self.unpack(theta))
        rest = self.settled(np.broadcast_to(rest, len(theta)), theta)
        if self.periods.angles.any():
            rest = np.where(self.periods.contain(theta), rest, -np.inf)
        return rest, side_by_side(parts, len(theta))

    def settled(self, values: Array, theta: Array) -> Array:
        """Return log densities that are minus infinity only where the model declares so.

        Any other that is not finite becomes NaN: float64 gave out, and the density is unknown.
        """
        if (finite := np.isfinite(values)).all():
            return values
        values = np.array(values)
        values[~finite] = np.where(self._excluded(*self.unpack(theta[~finite]))[0], -np.inf, np.nan)
        return values

    @cached_property
    def _excluded(self) -> Evaluator:
        others = [t.node for t in self.terms if not t.node.sources & self.latent_bits]
        return self.plan([excluded([*others, *self._fragile.values()], self.conditions)])

    def coefficients(self, theta: Array) -> Array:
        """Return the problem's coefficients."""
        return self.evaluate(theta)[1]

    @cached_property
    def recovered(self) -> dict[Node, ParametricMap]:
        """The nodes whose values fix every other latent node, in the problem's unknowns.

        Reading a scan's states from the solution saves running the loop, which may be unstable.
        """
        implied = set(self.extraction.implied)
        loops = [
            node
            for node in self._below
            if isinstance(node.op, Loop)
            and implied.intersection(node.op.recurrence.states[node.op.output :][:1])
        ]
        return {n: self.extraction.form(n) for n in [*(v.input for v in self.latents), *loops]}

    def latent_values(self, table: Array, z: Array) -> dict[Node, Array]:
        """Return a batch for each node of `recovered`, given a few rows of `table` and `z`."""
        values = {}
        for node, form in self.recovered.items():
            rows = [form.at(c, self.problem.size)(row) for c, row in zip(table, z)]
            values[node] = np.reshape(rows, (len(z), *node.shape))
        return values

    def table(self, theta: Array) -> Array:
        """Return all coefficients: the problem's, and those that other forms have added."""
        return side_by_side(self.plan(self.table_nodes)(*self.unpack(theta)), len(theta))

    @property
    def table_nodes(self) -> list[Node]:
        """The nodes whose elements `table` returns."""
        own = self.coefficient_nodes
        return [*own, *self.extraction.table.nodes[len(own) :]]

    def not_finite(self) -> ValueError:
        """Return the error that says which variable makes the density infinite or NaN."""
        found = not_finite(self.traced, self.terms, self.latent_bits)
        return found or ValueError("The model's log density overflows float64; rescale the data.")

    def verify(self, theta: Array) -> None:
        """Compare the problem with the graph at one point, where that is cheap."""
        problem = self.problem
        if problem.size + sum(block.residual.rows for block in problem.blocks) > _VERIFY_BELOW:
            return
        z = np.cos(np.arange(problem.size) ** 2 + 1.0)
        [coefficients] = table = self.table(theta[None])
        values = self.latent_values(table, z[None])
        plan = Evaluator(self._quadratic, [*(v.input for v in self.hyperparameters), *values])
        terms = plan(*self.unpack(theta[None]), *values.values())
        expected, scale = (sum(f(term).sum() for term in terms) for f in (np.asarray, np.abs))
        found = problem.at(coefficients).log_density(z) - self.extraction.log_jacobian(coefficients)
        if abs(found - expected) > 1e-5 * (1 + scale):
            raise RuntimeError(
                f"The Gaussian form has log density {found} where the model has {expected}. "
                "This is a fault in pymc_lgs: please report the model."
            )


def total(nodes: Sequence[Node]) -> Node:
    """Return the sum of all elements of all nodes."""
    return elementwise(ps.add, literal(0.0), *(ops.reduced(node) for node in nodes))


def side_by_side(batches: Sequence[Array], count: int) -> Array:
    """Return batches flattened and joined into one ``(count, width)`` array."""
    out = np.empty((count, sum(batch[0].size for batch in batches)))
    start = 0
    for batch in batches:
        out[:, start : start + batch[0].size] = batch.reshape(len(batch), -1)
        start += batch[0].size
    return out


def unpacked(rows: Array, nodes: Sequence[Node]) -> list[Array]:
    """Undo `side_by_side`: return a batch for each node."""
    batches, start = [], 0
    for node in nodes:
        flat = rows[:, start : start + node.size].astype(node.dtype, copy=False)
        batches.append(flat.reshape(len(rows), *node.shape))
        start += node.size
    return batches
