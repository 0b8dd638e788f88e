"""Affine operations written as a `scan`, with a Python loop for a twin."""

import numpy as np
import pytensor
import pytensor.tensor as pt

from tests.fuzz.parameters import coefficient, persistence
from tests.fuzz.shaping import as_matrix, as_vector, at_most, broadcast, companion
from tests.fuzz.twin import aligned, contract, derived


def scanned(step, sequences, history, lags, parameters=(), numeric_step=None):
    """Run ``step(*rows, *lagged states, *parameters)`` from the initial states in `history`."""
    count = len(sequences)

    def symbolic(*operands):
        start = operands[count]
        return pytensor.scan(
            step,
            sequences=operands[:count],
            outputs_info=start[0] if lags == [-1] else {"initial": start, "taps": lags},
            non_sequences=operands[count + 1 :],
            return_updates=False,
        )

    def numeric(*operands):
        states = list(operands[count])
        for rows in zip(*operands[:count]):
            lagged = [states[lag] for lag in lags]
            states.append((numeric_step or step)(*rows, *lagged, *operands[count + 1 :]))
        return np.array(aligned(*states[history.shape[0] :]))

    return derived(symbolic, numeric, *sequences, history, *parameters)


def _series(x):
    """Return `x` with time on its first axis. A scan cannot carry a state of unknown length."""
    x = as_vector(x) if x.ndim != 2 else x
    return derived(lambda v: pt.specify_shape(v, x.shape), np.asarray, x)


def _history(draft, shape):
    start = companion(draft, shape) if draft.one_in(2) else draft.noise(shape)
    return derived(lambda v: pt.specify_shape(v, shape), np.asarray, start)


def autoregression(draft, x):
    x = _series(x)
    parameters = [persistence(draft), coefficient(draft)]
    history = _history(draft, (1, *x.shape[1:]))
    return scanned(lambda e, last, rho, gain: rho * last + gain * e, [x], history, [-1], parameters)


def time_varying(draft, x):
    x = _series(x)
    rhos = draft.data(draft.rng.uniform(-1, 1, x.shape[:1]) * (draft.rng.random(x.shape[0]) < 0.9))
    history = _history(draft, (1, *x.shape[1:]))
    return scanned(lambda e, rho, last: rho * last + e, [x, rhos], history, [-1])


def with_taps(draft, x):
    x, lags = _series(x), draft.pick([-2, -1], [-3, -1], [-1, -2], [-4, -2])
    history = _history(draft, (-min(lags), *x.shape[1:]))
    rhos = persistence(draft, (2,)) / 2
    return scanned(lambda e, a, b, rho: rho[0] * a + rho[1] * b + e, [x], history, lags, [rhos])


def vector_state(draft, x):
    """Shocks move the whole state, or only some directions of it."""
    x = as_matrix(draft, x)
    x = _series(x if x.shape[1] <= 4 else as_vector(x)[:, None])
    size = draft.integer(2, 3)
    rotation = np.linalg.qr(draft.rng.standard_normal((size, size)))[0]
    transition = draft.data(rotation) * persistence(draft)
    loading = draft.pick(np.eye(size, x.shape[1]), draft.rng.standard_normal((size, x.shape[1])))
    return scanned(
        lambda e, last, a, b: pt.specify_shape(a @ last + b @ e, size),
        [x],
        _history(draft, (1, size)),
        [-1],
        [transition, draft.data(loading)],
        lambda e, last, a, b: contract("ij,j->i", a, last) + contract("ij,j->i", b, e),
    )


def without_shocks(draft, x):
    x = _series(as_vector(at_most(draft, x, 4))[None])
    inputs = draft.noise((draft.length(draft.size.most_elements // x.size),))
    return scanned(lambda u, last, rho: rho * last + u, [inputs], x, [-1], [persistence(draft)])


def level_and_slope(draft, x):
    """Two states, and an output that is not fed back."""
    x, output = as_vector(x), draft.integer(0, 2)
    shocks = (
        companion(draft, x.shape) if draft.one_in(2) else broadcast(coefficient(draft), x.shape)
    )

    def step(e, u, level, slope, rho):
        return 0.9 * level + 0.3 * slope + u, rho * slope + e, level - slope + e

    def symbolic(e, u, level, rho):
        states = [level, pt.zeros(()), None]
        return pytensor.scan(step, [e, u], states, [rho], return_updates=False)[output]

    def numeric(e, u, level, rho):
        slope, rows = np.zeros(1), []
        for row in zip(e, u):
            level, slope, _ = outputs = step(*row, level, slope, rho)
            rows.append(outputs[output])
        return np.array(aligned(*rows))

    return derived(symbolic, numeric, x, shocks, _history(draft, ()), persistence(draft))


def row_by_row(draft, x):
    x = _series(x)
    return derived(
        lambda x, a: pytensor.scan(lambda e, a: a * e - 1, x, None, a, return_updates=False),
        lambda x, a: a * x - 1,
        x,
        coefficient(draft),
    )


RECURRENCES = [autoregression, time_varying, with_taps, vector_state, without_shocks]
RECURRENCES += [level_and_slope, row_by_row]
