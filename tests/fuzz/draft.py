"""A model under construction: its random choices, its variables and its twin density."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np
import pymc as pm

from tests.fuzz.densities import total
from tests.fuzz.twin import Twin, fixed


@dataclass(frozen=True)
class Size:
    """Axis lengths, and the most elements in a free variable and in an expression."""

    lengths: tuple
    most_free: int
    most_elements: int


SHORT = (2, 3, 4, 5, 1, 6)
# The longer lengths lie on both sides of the sizes at which the library changes its method.
SIZES = {
    "small": Size(SHORT, 16, 60),
    "medium": Size((9, 10, 12, 31, 32, 40, 64, 65, 70, 100, 127, 128), 130, 300),
    "large": Size((255, 256, 270, 300, 511, 512, 600), 310, 1300),
}


@dataclass(frozen=True)
class Free:
    """A free variable.

    `basis` has orthonormal columns that span its values, where that is not all of space.
    `backward` maps PyMC's transformed value to the value and the log Jacobian.
    """

    shape: tuple
    basis: np.ndarray | None = None
    backward: Callable | None = None

    @property
    def dimension(self):
        return prod(self.shape) if self.basis is None else self.basis.shape[1]

    def spanned(self, coordinates):
        values = coordinates if self.basis is None else self.basis @ coordinates
        return values.reshape(*self.shape, -1)


class Draft:
    """Structure comes from `random`, which Hypothesis can shrink; numbers come from `rng`."""

    def __init__(self, random, size, hyperparameters):
        self.random, self.size = random, SIZES[size]
        self.rng = np.random.default_rng(random.randint(0, 2**32))
        self.allows_hyperparameters = hyperparameters
        self.model = pm.Model()
        self.free = {}
        self.hyperparameters = []
        self.deterministics = {}
        self.nonlinear = set()
        self.pool = []
        self.terms = []
        self.omits_constant = False
        self.recipe = []
        self._names = 0

    def integer(self, low, high):
        return self.random.randint(low, high)

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def one_in(self, count):
        return self.integer(1, count) == count

    def step(self, options):
        """Pick from a list of functions or names, and keep the choice for a failure's report."""
        option = self.pick(*options)
        self.recipe.append(getattr(option, "__name__", option))
        return option

    def name(self, stem):
        self._names += 1
        return f"{stem}{self._names}"

    def length(self, most):
        lengths = [n for n in (SHORT if self.one_in(5) else self.size.lengths) if n <= most]
        return self.pick(*(lengths or [n for n in SHORT if n <= max(most, 1)]))

    def shape(self, most):
        shape = []
        for _ in range(self.pick(1, 1, 1, 1, 2, 2, 2, 3, 0)):
            shape.insert(self.integer(0, len(shape)), self.length(most // prod(shape)))
        return tuple(shape)

    def part_of(self, shape):
        """Return a shape that broadcasts to `shape`, also where lengths are not static."""
        return shape[self.integer(0, len(shape)) :]

    def data(self, value):
        if self.one_in(5):
            self.recipe.append("pm.Data")
            return fixed(value, pm.Data(self.name("data"), value))
        return fixed(value)

    def noise(self, shape, scale=1.0):
        return self.data(scale * self.rng.standard_normal(shape))

    def declare(self, name, free):
        self.free[name] = free
        return Twin(self.model[name], lambda points: points[name], free.shape)

    def add_term(self, density, *operands):
        self.terms.append(lambda points: density(*(x(points) for x in operands)))

    def record(self, x):
        name = self.name("recorded")
        self.deterministics[name] = x
        return Twin(pm.Deterministic(name, x.symbolic), x, x.shape)

    def density(self, points):
        return total(*(term(points) for term in self.terms))
