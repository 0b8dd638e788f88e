"""Predict whether NUTS on the original model would give effective draws sooner than we do.

Integrating can cost the cube of the block's size where one gradient of the original costs its
square. That pays only if the original is hard for NUTS. The predictions come from counts of
operations and never from a clock, so a seed fixes the route.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_lgs.analysis.split import SplitModel, side_by_side, total, unpacked
from pymc_lgs.errors import SamplerFailed
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.gradient import gradients
from pymc_lgs.graph.linalg import MatMul, Solve
from pymc_lgs.graph.node import Node, UntraceableError, literal, varying
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.hmc.walkers import Gradient
from pymc_lgs.samplers.hmc.warmup import warm_up

# Fitted to nutpie with a warm compile cache, on models that it finds easy.
_SETUP_SECONDS = 0.9
_TUNING, _FEWEST_STEPS, _PARALLEL_CHAINS = 400, 7, 2
_STEPS_IN_ONE_DIMENSION = 2.2  # they grow as the fourth root of the dimension
_SECONDS_PER_GRADIENT = 4e-6
_SECONDS_PER_ELEMENT = 6e-10
_SECONDS_PER_PRODUCT = 2.6e-10
_SMALL_MATRIX, _SECONDS_PER_SOLVED = 24, 3e-8
_WORTH_OF_A_DRAW = 1.8  # in ours: NUTS is antithetic on an easy model

_PILOT_WALKERS, _PILOT_ITERATIONS = 4, 40
_HARMLESS_INFLATION = 7.0  # what chance gives the largest of many estimates
_SEPARATE_MODES = 300.0
_FEWEST_FOR_A_MEDIAN = 20
_USUAL_SLOWDOWN, _WORST_SLOWDOWN = 15.0, 60.0


def nuts_is_faster(
    marginal: Marginal,
    seconds: float,
    rng: np.random.Generator,
    settings: Mapping[str, Any],
) -> bool:
    """Whether `pm.sample` should beat a route of ours that takes `seconds`."""
    split, chains, draws = marginal.split, settings["chains"], settings["draws"]
    # PyMC is slow with discrete variables, and with the scales that strain our arithmetic.
    if split.discrete.any() or marginal.integrator.ill_conditioned:
        return False
    size = len(split.start) + split.problem.size
    steps = max(_FEWEST_STEPS, _STEPS_IN_ONE_DIMENSION * size**0.25)
    rounds = -(-chains // _PARALLEL_CHAINS) * (_TUNING + draws) * steps
    at_best = _SETUP_SECONDS + rounds * _gradient_seconds(split)
    handicap = _WORTH_OF_A_DRAW * seconds / at_best
    if not 1 < handicap < _WORST_SLOWDOWN or not split.latents:
        return handicap > 1
    try:
        return not 2 * (_inflation(marginal, rng) - _HARMLESS_INFLATION) > handicap
    except (SamplerFailed, UntraceableError):
        return handicap > _USUAL_SLOWDOWN


def _gradient_seconds(split: SplitModel) -> float:
    """Predict the time of one compiled gradient of the original model."""
    nodes = varying(term.node for term in split.terms)
    return _SECONDS_PER_GRADIENT + sum(map(_node_seconds, nodes))


def _node_seconds(node: Node) -> float:
    if not node.inputs:
        return 0.0
    if isinstance(node.op, Solve) and node.shape[-2] < _SMALL_MATRIX:
        return _SECONDS_PER_SOLVED * node.size
    products = node.size * node.inputs[0].shape[-1] if isinstance(node.op, MatMul) else 0
    return _SECONDS_PER_ELEMENT * node.op.work(node) + _SECONDS_PER_PRODUCT * products


def _inflation(marginal: Marginal, rng: np.random.Generator) -> float:
    """Return how far the variables' variances exceed their variances given all the others.

    A funnel or a ridge makes that large, and slows NUTS roughly in proportion. A short run on the
    original model, whose gradient is cheap, finds typical hyperparameters.
    """
    split = marginal.split
    gradient, count = _joint_gradient(split), len(split.start)
    start = np.pad(split.start, (0, sum(v.input.size for v in split.latents)))
    starts = np.tile(start, (_PILOT_WALKERS, 1))
    history = warm_up(gradient, starts, rng, iterations=_PILOT_ITERATIONS).history
    theta = np.concatenate(history.points)[:, :count]
    z = marginal.integrator.draw(split.coefficients(theta), np.full(len(theta), 2), rng)
    theta = theta.repeat(2, axis=0)
    latents = split.latent_values(split.table(theta), z)
    points = side_by_side([theta, *(latents[v.input] for v in split.latents)], len(z))
    of_theta, of_latents = np.split(points.var(axis=0) * gradient(points)[1].var(axis=0), [count])
    if of_theta.max() > _SEPARATE_MODES:
        return np.inf  # NUTS would stay in whichever mode it came to
    # The few values of theta depend on each other, so only the median of many is more than noise.
    typical = np.median(of_theta) if count >= _FEWEST_FOR_A_MEDIAN else 0.0
    return max(_HARMLESS_INFLATION * typical, of_latents.max())


def _joint_gradient(split: SplitModel) -> Gradient:
    """Return the original density, over the hyperparameters and then the latents."""
    inputs = [v.input for v in (*split.hyperparameters, *split.latents)]
    density = total([term.node for term in split.terms])
    slopes = gradients([(density, literal(1.0))], inputs, split.traced.tracer, guarded=True)
    plan = Evaluator([density, *slopes], inputs)

    def gradient(points: Array) -> tuple[Array, Array]:
        values, *parts = plan(*unpacked(points, inputs))
        return np.array(values), side_by_side(parts, len(points))

    return gradient
