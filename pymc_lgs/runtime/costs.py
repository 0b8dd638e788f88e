"""How long things take, in seconds on one core.

Choices between methods, and budgets, come from these and from counts of operations. None comes
from a clock, so a seed fixes the result. Only their ratios matter, and an error of two costs at
most that much time. Unless it says otherwise, each is a round figure for the CPU time of the
operation that it names, over its count, on the machine of docs/performance.md. Whole
factorisations of fields and crossed factors take 1.2 to 2.4 times what these add up to.
"""

from typing import Any

ELEMENT = 1e-9
"""One element of one NumPy operation. A sine takes ten times that, but counting it so would cut
the search for modes short on periodic models, which need it most."""
NORMAL = 1e-8
"""One normal draw, with its arithmetic and its storage."""
SPARSE_PRODUCT = 5e-10
"""One entry of a sparse matrix, times one of many columns."""
DENSE_PRODUCT = 3e-11
"""One multiplication and addition in a product of large matrices."""
THREADS = 5e-3
"""The least work, by choice, for which to start threads."""
DENSE_SPEEDUP = 6
"""How much quicker than sparse entries those of a thin dense matrix multiply."""
PYTHON_ELEMENT, PERFORM = 5e-7, 2e-5
"""One element of `np.vectorize`, and one `perform`: about four times those of `erf` and `sort`."""
SCAN_STEP = 2e-7
"""Python's share of one step of a scan, 8e-6 for a short body, spread over a batch of 40."""
DETERMINANT_CALL, DETERMINANT_ENTRY = 5e-5, 6e-9
"""One sparse log determinant, and each entry of its factor: fitted to lattices of 10² to 200²."""

LEVEL, LEVEL_PAIR = 2e-7, 2e-9
"""One level of an `EliminationPlan` for one member of a batch, and one product in it."""
SUPERNODAL_CALL, SUPERNODE, SUPERNODAL_UPDATE = 2e-4, 3e-7, 1e-9
"""Python's share of a supernodal factor, one supernode, and one entry that it sends to others."""
GRAM, LISTED_TERM, LISTING = 5e-4, 4e-9, 4e-8
"""One call of `gram`; one term of a `Precision` at one point; and listing that term, once."""
SERIES = 5e-3
"""The least saving, by choice, for which to set up `SeriesDraws`."""
NEGLIGIBLE_POINT = 1e-4
"""By choice, a point so cheap that drawing by a series could save little."""
DIRECT_GRADIENT = 3e-4
"""Python's share of the gradient of a direct block at one point."""
SOLVE, SOLVED_ENTRY, RETRY = 2e-4, 2e-7, 8e-4
"""Python's share of `solve`, one sparse entry of its problem, and a `solve` that climbs."""
DOUBLE_DOUBLE_SLOWDOWN = 70
"""Of `solve`, on walks and on grouped rows."""
LOO_SOLVE, LOO_SOLVED_POINT, LOO_POINT = 2e-3, 3e-7, 2e-8
"""Python's share of scoring one draw alone, one point of that, and one point in a batch."""

# The samplers' times are chosen, as round figures. They set how thorough the search for modes is,
# so a change calls for the slow tests of tests/multimodal.
BATCH = 2.5e-4
"""Python's share of one batch of densities or gradients."""
SEARCH_ROUND, SEARCH_BUDGET = 0.5, 10.0
"""The least allowed for a round of the search, and for all rounds: waits that a user accepts."""
START_CANDIDATES, SUPPORT_ROUND = 0.002, 0.01
"""For choosing among starts, and for one try at finding the support: small shares of a round."""
LONG_BATCH = 0.5
"""One scan of an integer, or one batch of proposals, so that a progress bar keeps moving."""
CHEAP_POINT, CHEAP_HESSIAN, COSTLY_POINT = 1e-5, 2e-5, 3e-5
"""About a tenth of `BATCH`: below it an ascent saves batches, and above it points."""
INTERPOLATED_POINT, INTERPOLATION_BREAK_EVEN = 2e-6, {1: 3e-6, 2: 3e-6, 3: 4e-6, 4: 4e-5}
"""One point of a `Surrogate`, and by dimension the cost of a point that repays fitting one."""

# Fitted to whole runs of nutpie with a warm compile cache, on models that it finds easy.
NUTS_SETUP, NUTS_GRADIENT = 0.9, 4e-6
"""What a run takes before its first step, and a gradient apart from its arithmetic."""
NUTS_ELEMENT, NUTS_PRODUCT, NUTS_SOLVED = 6e-10, 2.6e-10, 3e-8
"""In a gradient: one element, one term of a matrix product, and one element of a small solve."""
NUTS_TUNING, NUTS_PARALLEL_CHAINS = 400, 2
"""The draws of its warm-up, and how many chains run at once."""
NUTS_FEWEST_STEPS, NUTS_STEPS = 7, 2.2
"""The steps of a draw: at least, and over the fourth root of the dimension."""
NUTS_FUNNEL = 5.0
"""Iterations for each effective draw of a scale, for each time that its latents add its marginal
curvature. It measured about 20 on two fields, which are the hardest case."""
NUTS_WORTH = 1.8
"""The effective size of one of its draws, in ours: NUTS is antithetic on an easy model."""


def cholesky(order: int) -> float:
    """Return the time of one dense factorisation in a batch, with its copies."""
    return 4e-9 * order**2 + 7e-12 * order**3


def multiplying(matrix: Any) -> float:
    """Return the time of a dense or sparse matrix times one of many columns."""
    return SPARSE_PRODUCT * matrix.size / (1 if hasattr(matrix, "nnz") else DENSE_SPEEDUP)
