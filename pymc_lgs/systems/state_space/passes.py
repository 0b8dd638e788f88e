"""Prepare the arrays that the kernels work on, and run them."""

from collections import Counter
from typing import Any, Literal, NamedTuple

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.limits import require_memory
from pymc_lgs.solvers.jit import Kernel
from pymc_lgs.systems.state_space import kernels
from pymc_lgs.systems.state_space.parameters import State

_work_so_far: Counter[Kernel] = Counter()


class Sensing(NamedTuple):
    """Observations less their offset, with stacks of their matrices and of sds or roots."""

    y: Array
    observation: Array
    noise: Array


class Motion(NamedTuple):
    """How many transitions to make, with stacks of their matrices, drifts and noise roots."""

    moves: int
    transition: Array
    drift: Array
    shocks: Array


class History(NamedTuple):
    """The filtered state at each step, and the length of the tape at that point."""

    means: Array
    roots: Array
    diffuse_roots: Array
    marks: Array


class ForwardPass:
    """One run of the filter.

    Parameters
    ----------
    start : State
        The first state, before its observation.
    sensing, motion
        The observations and transitions.
    keep : {"last", "states", "tape"}
        How much to remember. Only a pass with a tape can be played backwards.
    """

    def __init__(
        self,
        start: State,
        sensing: Sensing,
        motion: Motion,
        keep: Literal["last", "states", "tape"],
    ) -> None:
        size, flat = start.diffuse.shape
        steps, series = sensing.y.shape
        kept, taped = (1 if keep == "last" else steps), (steps if keep == "tape" else 0)
        per_triangle = size * (size - 1) // 2
        per_step = per_triangle + (series + motion.shocks.shape[2]) * (size + 1)
        capacity = max(taped, 1) * per_step + (flat + 1) * (per_triangle + flat + 2 * size + 3)
        require_memory(
            kept * size * (size + 3) + 3 * capacity,
            f"Keeping {steps:,} steps of {size:,} states",
            "`log_likelihood` and `update` keep only one.",
        )
        # Pages that are never written cost nothing, so these bounds may be generous.
        tape = np.empty((capacity, 3), np.uint16), np.empty((capacity, 2))
        shapes = (kept, size), (kept, size, size), (kept, size, flat)
        means, roots, diffuse_roots = map(np.empty, shapes)
        self.history = History(means, roots, diffuse_roots, np.empty(taped, np.int64))

        mean, root = start.mean.copy(), np.zeros((size, size + 1 + flat))
        root[:, : start.root.shape[1]], root[:, size + 1 :] = start.root, start.diffuse
        sensing, log_determinant = _decorrelated(sensing)
        log_density, unresolved, self.diffuse_steps, degenerate = _run(
            kernels.run_filter,
            steps * _work_per_step(size),
            mean,
            root,
            start.unresolved,
            _plain(sensing),
            (motion.moves, *_plain(motion[1:])),
            tuple(self.history),
            tape,
        )
        if degenerate >= 0:
            raise ValueError(
                f"At step {degenerate} the past fixes an observation exactly, so it has no "
                "density. Give `observation_cov` a positive variance."
            )
        if not np.isfinite(log_density + mean.sum() + root.sum()):
            raise ValueError("The state overflows float64, because `transition` is explosive.")
        self.end = State(mean, root[:, :size], root[:, size + 1 :], unresolved)
        self._log_density = log_density + log_determinant
        if taped:
            # Nothing follows the last step, so all that is still free keeps its prior.
            last = self.history.marks[-1]
            self._tape = tape[0][: last + size], tape[1][: last + size]
            self._tape[0][last:] = np.arange(size)[:, None]
            self._tape[0][last:, 0] = kernels.RELEASE

    def require_identified(self) -> None:
        """Raise unless the observations have fixed every diffuse direction."""
        if self.end.unresolved:
            raise UnidentifiedError(
                f"`y` leaves {self.end.unresolved} of the diffuse initial states undetermined. "
                "Give more data, or a finite `initial_cov`."
            )

    @property
    def log_likelihood(self) -> float:
        """The log density of the observations, integrated over the diffuse directions."""
        self.require_identified()
        return float(self._log_density)

    @property
    def releases(self) -> int:
        """How many standard normal numbers one draw of the path takes."""
        codes = self._tape[0][self.history.marks[0] :]
        return int(np.count_nonzero(codes[:, 0] == kernels.RELEASE))

    def backwards(self, noise: Array | None = None, roots: bool = False) -> tuple[Array, ...]:
        """Return the smoothed means, variances and deviations.

        The deviations, ``(steps, states, columns)``, are draws if `noise` gives a row for each
        release. Otherwise they are roots of each step's covariance, if `roots` asks for them.
        """
        self.require_identified()
        steps, size, flat = self.history.diffuse_roots.shape
        columns = max(2 * size + 5, size + flat + 2) if noise is None else noise.shape[1]
        shape = (steps if roots or noise is not None else 0, size, columns)
        require_memory(np.prod(shape), f"A result of shape {shape}", "Use `.mean` and `.sd`.")
        results = np.empty((steps, size)), np.empty((steps, size)), np.zeros(shape)
        _run(
            kernels.run_smoother,
            steps * _work_per_step(size) * (1 + columns // 4),
            tuple(self.history),
            self.diffuse_steps,
            self._tape,
            np.zeros((size + 1 + flat, 1 + columns)),
            np.empty((0, 0)) if noise is None else noise,
            results,
        )
        return results


def _work_per_step(size: int) -> int:
    return 200 + 20 * size**2


def _run(kernel: Kernel, work: int, *arguments: Any) -> Any:
    """Run a kernel, which is interpreted until all its calls together are worth compiling."""
    _work_so_far[kernel] += work
    with np.errstate(all="ignore"):
        return kernel(*arguments, steps=_work_so_far[kernel])


def _plain(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """Return arrays of the one type that the kernels are compiled for."""
    return tuple(np.require(array, float, ["C", "W", "A"]) for array in arrays)


def _decorrelated(sensing: Sensing) -> tuple[Sensing, float]:
    """Make the noise independent between series, and return the log determinant of doing so."""
    y, observation, roots = sensing
    if roots.ndim == 2:
        return sensing, 0.0
    missing, eye = np.isnan(y), np.eye(y.shape[1])
    if missing.any():
        # A missing series gets a unit noise of its own, so that it stays out of the others.
        gaps = missing[:, :, None]
        roots = np.concatenate([roots * ~gaps, eye * gaps], axis=2)
    lower = np.linalg.qr(roots.mT, mode="r").mT
    whiten = np.linalg.inv(lower)
    whitened = np.einsum("...ij,...j", whiten, np.where(missing, 0.0, y))
    whitened[missing] = np.nan
    log_sds = np.log(np.abs(lower.diagonal(axis1=1, axis2=2)))
    log_determinant = -np.broadcast_to(log_sds, y.shape).sum()
    return Sensing(whitened, whiten @ observation, np.ones((1, len(eye)))), log_determinant
