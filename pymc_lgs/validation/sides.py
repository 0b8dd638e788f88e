"""Line up the posterior under test and the MCMC draws, element by element."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_lgs.errors import quoted
from pymc_lgs.gaussian import Gaussian
from pymc_lgs.inference.results import element_names
from pymc_lgs.newdata.labels import as_index, positions
from pymc_lgs.plots.marginals import SAMPLE_DIMS, draws_in, labelled
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory

_FEWEST_DRAWS_PER_CHAIN = 100


class CannotJudgeError(Exception):
    """The two sides cannot be compared. The message is the cause of an inconclusive verdict."""


class Sides(NamedTuple):
    """What is compared. Draws have shape ``(element, chain, draw)``.

    Attributes
    ----------
    labels, variables : ndarray of str
        Each element's own name, and that of its variable.
    sampled, claimed : ndarray
        The MCMC draws, and draws from the posterior under test.
    moments : ndarray or None
        Each element's mean and sd, as two columns, where the posterior under test is exact.
    """

    labels: Array
    variables: Array
    sampled: Array
    claimed: Array
    moments: Array | None

    def take(self, elements: Array | slice) -> "Sides":
        """Return some of the elements."""
        parts: list[Any] = [None if part is None else part[elements] for part in self]
        return Sides(*parts)


def line_up(
    posterior: Any, idata: xr.DataTree, names: Sequence[str], rng: np.random.Generator
) -> Sides:
    """Return the elements of the named variables, without those that both sides hold fixed."""
    if isinstance(posterior, xr.DataTree):
        draws = _select(posterior, names, "the posterior under test")
        templates = [variable.isel(chain=0, draw=0, drop=True) for variable in draws]
        sampled = _flatten(_select(idata, names, "the trace"), templates)
        claimed, moments = _flatten(draws, templates), None
    else:
        joint, templates = _exact_joint(posterior, names)
        sampled = _flatten(_select(idata, names, "the trace"), templates)
        independent = joint.sample(sampled[0].size, rng)
        claimed = independent.reshape(len(independent), -1).T.reshape(sampled.shape)
        moments = np.column_stack([np.ravel(joint.mean), np.ravel(joint.sd)])
    labels = np.concatenate([element_names(template) for template in templates])
    variables = np.repeat(names, [template.size for template in templates])
    sides = Sides(labels, variables, sampled, claimed, moments)

    if (np.ptp(sampled, axis=2) == 0).all(axis=0).any():
        raise CannotJudgeError("A chain of the trace never moved.")
    fixed = _fixed_on_both_sides(sides)
    if fixed.all():
        raise CannotJudgeError("Every element is constant, so there is no distribution to compare.")
    return sides.take(~fixed) if fixed.any() else sides


def _exact_joint(posterior: Any, names: Sequence[str]) -> tuple[Gaussian, list[xr.DataArray]]:
    """Return the joint Gaussian of the variables, and each one's shape and labels."""
    if isinstance(posterior, Gaussian):
        return posterior, [labelled(posterior.mean, names[0])]
    templates = []
    for name in names:
        try:
            templates.append(labelled(posterior[name].mean, name))
        except KeyError:
            raise CannotJudgeError(_missing([name], "the posterior under test")) from None
    return posterior.joint(*names), templates


def _missing(names: Sequence[str], side: str) -> str:
    return f"Variables are missing from {side}: {quoted(names)}. `var_names` selects others."


def _select(tree: xr.DataTree, names: Sequence[str], side: str) -> list[xr.DataArray]:
    """Return the draws of each variable, provided that they can show Monte Carlo error."""
    draws = draws_in(tree)
    if absent := [name for name in names if name not in draws.data_vars]:
        raise CannotJudgeError(_missing(absent, side))
    if draws.sizes.get("chain", 1) < 2:
        raise CannotJudgeError(f"There is one chain in {side}, and convergence shows only in two.")
    if (length := draws.sizes.get("draw", 1)) < _FEWEST_DRAWS_PER_CHAIN:
        raise CannotJudgeError(
            f"The chains of {side} are too short: {length} draws each, where "
            f"{_FEWEST_DRAWS_PER_CHAIN} are needed."
        )
    if broken := [name for name in names if not np.isfinite(draws[name].values).all()]:
        raise CannotJudgeError(f"There are NaN or infinite draws of {quoted(broken)} in {side}.")
    floats = sum(draws[name].size for name in names)
    require_memory(4 * floats, "The comparison", "Choose fewer variables with `var_names`.")
    return [draws[name] for name in names]


def _flatten(variables: Sequence[xr.DataArray], templates: Sequence[xr.DataArray]) -> Array:
    """Return the draws of all elements, in the order that the templates give them."""
    blocks = []
    for draws, template in zip(variables, templates):
        shared = [dim for dim in template.dims if dim in draws.dims]
        dims = shared if len(shared) == template.ndim else []
        draws = draws.transpose(*dims, ..., *SAMPLE_DIMS)
        if draws.shape[:-2] != template.shape:
            raise CannotJudgeError(
                f"'{template.name}' has shape {draws.shape[:-2]} in the trace and "
                f"{template.shape} in the posterior under test."
            )
        for dim in shared:
            if dim in template.indexes and draws.get_index(dim).is_unique:
                ours, theirs = (as_index(side.get_index(dim)) for side in (template, draws))
                # Labels that cannot be matched leave the order as it is, for the draws to judge.
                with suppress(ValueError):
                    order = positions(ours, theirs, f"'{dim}'")
                    draws = draws.isel({dim: order}) if (order >= 0).all() else draws
        blocks.append(draws.values.reshape(template.size, *draws.shape[-2:]))
    return np.concatenate(blocks, dtype=float)


def _fixed_on_both_sides(sides: Sides) -> Array:
    """Flag elements, such as a correlation matrix's diagonal, that vary only by rounding."""
    low, high = sides.sampled.min(axis=(1, 2)), sides.sampled.max(axis=(1, 2))
    sizes = np.maximum(-low, high)
    # An element that cancels to zero carries the rounding of its terms, which its size hides.
    terms = np.full(sizes.size, min(1.0, sizes.max()))
    for name in np.unique(sides.variables):
        own = sides.variables == name
        terms[own] = np.maximum(terms[own], (high - low)[own].max())
    still = high - low <= 100 * np.finfo(float).eps * np.maximum(sizes, terms)
    # A variance that cancels leaves an sd with only half the digits.
    strays = np.maximum(sides.claimed.max(axis=(1, 2)) - low, high - sides.claimed.min(axis=(1, 2)))
    return still & (strays <= 1e-12 * sizes + 1e-7 * terms)
