"""Predict, from counts of operations, whether NUTS on the original model would be faster."""

from math import ceil

import numpy as np

from pymc_lgs.analysis.split import side_by_side, total, unpacked
from pymc_lgs.errors import SamplerFailed
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.gradient import gradients
from pymc_lgs.graph.linalg import MatMul, Solve
from pymc_lgs.graph.node import Node, UntraceableError, literal, varying
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.hmc.walkers import warm_up

_SMALL_MATRIX = 24
_PILOT_WALKERS, _PILOT_ITERATIONS = 4, 40
_HARMLESS_INFLATION = 7.0  # what chance gives the largest of many estimates
_SEPARATE_MODES = 300.0
_FEWEST_FOR_A_MEDIAN = 20
_USUAL_SLOWDOWN, _WORST_SLOWDOWN = 15.0, 60.0


def nuts_is_faster(
    marginal: Marginal, seconds: float, draws: int, chains: int, rng: np.random.Generator
) -> bool:
    """Say whether `pm.sample` should give effective draws sooner than a route of `seconds`.

    Integrating can cost the cube of the block's size where one gradient of the original costs
    its square. That pays only if the original is hard for NUTS.
    """
    split = marginal.split
    # PyMC is slow with discrete variables, and with the scales that strain our arithmetic.
    if split.discrete.any() or marginal.integrator.ill_conditioned:
        return False
    size = len(split.start) + split.problem.size
    steps = max(costs.NUTS_FEWEST_STEPS, costs.NUTS_STEPS * size**0.25)
    rounds = ceil(chains / costs.NUTS_PARALLEL_CHAINS) * (costs.NUTS_TUNING + draws)
    arithmetic = sum(map(_node_seconds, varying(term.node for term in split.terms)))
    at_best = costs.NUTS_SETUP + rounds * steps * (costs.NUTS_GRADIENT + arithmetic)
    handicap = costs.NUTS_WORTH * seconds / at_best
    if not 1 < handicap < _WORST_SLOWDOWN or not split.latents:
        return handicap > 1
    try:
        with marginal.threads():
            return not _slowdown(marginal, rng) > handicap
    except (SamplerFailed, UntraceableError):
        return handicap > _USUAL_SLOWDOWN


def _node_seconds(node: Node) -> float:
    """Predict the time of a node in one compiled gradient of the original model."""
    if not node.inputs:
        return 0.0
    if isinstance(node.op, Solve) and node.shape[-2] < _SMALL_MATRIX:
        return costs.NUTS_SOLVED * node.size
    products = node.size * node.inputs[0].shape[-1] if isinstance(node.op, MatMul) else 0
    return costs.NUTS_ELEMENT * node.op.work(node) + costs.NUTS_PRODUCT * products


def _slowdown(marginal: Marginal, rng: np.random.Generator) -> float:
    """Predict how many times slower NUTS is on the original model than on an easy one.

    That follows how far a variable's variance exceeds its variance given all the others, as in a
    funnel or on a ridge. A short run on the original model finds typical hyperparameters.
    """
    split = marginal.split
    inputs = [v.input for v in (*split.hyperparameters, *split.latents)]
    density = total([term.node for term in split.terms])
    slopes = gradients([(density, literal(1.0))], inputs, split.traced.tracer, guarded=True)
    plan, count = Evaluator([density, *slopes], inputs), len(split.start)

    def gradient(points: Array) -> tuple[Array, Array]:
        values, *parts = plan(*unpacked(points, inputs))
        return np.array(values), side_by_side(parts, len(points))

    start = np.pad(split.start, (0, sum(v.input.size for v in split.latents)))
    starts = np.tile(start, (_PILOT_WALKERS, 1))
    history = warm_up(gradient, starts, rng, iterations=_PILOT_ITERATIONS).history
    theta = np.concatenate(history.points)[:, :count]
    z = marginal.integrator.draw(split.coefficients(theta), np.full(len(theta), 2), rng)
    theta = theta.repeat(2, axis=0)
    latents = split.latent_values(split.table(theta), z)
    points = side_by_side([theta, *(latents[v.input] for v in split.latents)], len(z))
    pulls = gradient(points)[1]
    of_theta, of_latents = np.split(points.var(axis=0) * pulls.var(axis=0), [count])
    if of_theta.max() > _SEPARATE_MODES:
        return np.inf  # NUTS would stay in whichever mode it came to
    slowdown = 2 * (of_latents.max() - _HARMLESS_INFLATION)
    if count >= _FEWEST_FOR_A_MEDIAN:
        return max(slowdown, 2 * _HARMLESS_INFLATION * (np.median(of_theta) - 1))
    # The run's few values of theta show little of its variance. So compare the curvature of the
    # marginal density with what the latents add to it, which is the variance of their pull.
    added = np.mean((pulls[::2, :count] - pulls[1::2, :count]) ** 2, axis=0) / 2
    centre, steps = theta[-1], (1 + pulls[:, :count].var(axis=0)) ** -0.5
    around = centre + np.vstack([np.diag(steps), -np.diag(steps), 0 * steps])
    above, below, height = np.split(marginal.log_density(around), [count, 2 * count])
    curvature = np.fmax((2 * height - above - below) / steps**2, 1.0)
    return max(slowdown, 1 + costs.NUTS_FUNNEL * (added / curvature).max())
