"""A model without its Gaussian variables, and the way to get them back."""

import secrets
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numba
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

from pymc_lgs.analysis.partition import examine
from pymc_lgs.analysis.priors import require_icar_factors
from pymc_lgs.analysis.split import SplitModel, total
from pymc_lgs.factors import program
from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node, ordered
from pymc_lgs.graph.trace import restate
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.provenance import (
    hyperparameter_draws,
    is_sampled,
    recovered,
    require_posterior,
    require_same_fit,
)
from pymc_lgs.inference.results import reported
from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.integration.method import TOLERANCE
from pymc_lgs.model.copies import with_centred_kernels
from pymc_lgs.model.traced import PyMCModel, root_model
from pymc_lgs.runtime.arrays import Array, Seed
from pymc_lgs.runtime.process import public

_INTEGRATORS: WeakValueDictionary[int, Integrator] = WeakValueDictionary()
_SCALAR = numba.types.Array(numba.float64, 0, "C")


@public
def marginalize(model: PyMCModel | None = None) -> pm.Model:
    """Return a model over the remaining variables, with the Gaussian ones integrated out.

    Parameters
    ----------
    model : pymc.Model, optional
        Defaults to the enclosing ``with pm.Model()``. It is not altered.

    Returns
    -------
    pymc.Model
        An ordinary model for `pm.sample`, nutpie or `pm.find_MAP`. It holds the data as it is now.
        The integral is its Potential ``"marginal_likelihood"``. Variables that no data depend on
        are left out too, and `recover` draws them.

    Raises
    ------
    NotConjugateError
        If no variable is Gaussian.

    See Also
    --------
    recover : Adds the Gaussian variables to a trace of this model.
    """
    return with_centred_kernels(_marginal_model(split_model(model)))


@public
def recover(
    idata: xr.DataTree,
    model: PyMCModel | None = None,
    random_seed: Seed = None,
    var_names: Sequence[str] | None = None,
) -> xr.DataTree:
    """Draw the Gaussian variables exactly, given each draw of the others.

    Parameters
    ----------
    idata : xarray.DataTree
        A trace of ``marginalize(model)``. It is not altered.
    model : pymc.Model, optional
        The original model. Defaults to the enclosing ``with pm.Model()``.
    random_seed : int or numpy.random.Generator, optional
        The same seed gives the same draws.
    var_names : sequence of str, optional
        What to store. Defaults to all free variables and Deterministics.

    Returns
    -------
    xarray.DataTree
        A copy of `idata` with the original model's variables and data.
    """
    split = split_model(model)
    require_same_fit(idata, split.traced, "Sample again.")
    if is_sampled(idata):
        require_posterior(idata, split, hyperparameter_draws(idata, split))
    names = reported(split.traced.model, var_names)
    return recovered(idata, split, names, np.random.default_rng(random_seed))


def split_model(model: Any) -> SplitModel:
    """Return a model's `SplitModel`, or raise if that would leave out no variable."""
    analysis, traced = examine(root_model(model))
    if traced is None or not (analysis.gaussian or traced.predictive):
        raise analysis.refusal("No variable of this model can be integrated exactly.")
    require_icar_factors(traced)
    return SplitModel(traced, analysis.gaussian)


def _marginal_model(split: SplitModel) -> pm.Model:
    integrator = Marginal(split).integrator
    model, integrated, bits = split.traced.model, set(split.gaussian), split.latent_bits
    split.verify(split.start)
    mixed = {t.name for t in split.terms if t.node.sources & bits}
    observed = [rv for rv in model.observed_RVs if rv.name not in mixed]
    potentials = [potential for potential in model.potentials if potential.name not in mixed]
    free = [variable.rv for variable in split.hyperparameters]
    copies = _frozen_copies(split, [*free, *observed, *potentials])

    given = {v.value: _as_tensor(copies[v.rv]) for v in split.hyperparameters}
    given |= {v.value: pt.zeros(v.value.shape) for v in split.latents}
    own = [t.node for t in split.terms if t.name in integrated and not t.node.sources & bits]
    # A remaining variable with a Gaussian parent keeps its prior with that parent at zero, and
    # this cancels it: the true prior is inside the integral.
    stand_ins = [t.node for t in split.terms if t.role == "prior" and t.name in mixed - integrated]
    added = ops.checked(total(own), "", -np.inf, *split.conditions)
    plus, minus, *parts = restate([added, total(stand_ins), *split.coefficient_nodes], given)
    coefficients = pt.concatenate([part.ravel().astype("float64") for part in parts])
    integral = _log_normalizer(integrator, coefficients)

    with pm.Model(model=None) as reduced:
        for dim, length in model.dim_lengths.items():
            size = int(constant(split.traced.tracer(length)))
            reduced.add_coord(dim, model.coords.get(dim), length=size)
        for rv in free:
            reduced.register_rv(
                copies[rv],
                rv.name,
                dims=model.named_vars_to_dims.get(rv.name),
                default_transform=None,
                transform=model.rvs_to_transforms.get(rv),
                initval=model.rvs_to_initial_values.get(rv),
            )
        for rv in observed:
            data, dims = _frozen(rv, split.traced.tracer(rv)), model.named_vars_to_dims.get(rv.name)
            reduced.register_rv(copies[rv], rv.name, observed=data, dims=dims)
        for potential in potentials:
            pm.Potential(potential.name, _as_tensor(copies[potential]).copy())
        name = "marginal_likelihood"
        while name in reduced.named_vars:
            name += "_"
        pm.Potential(name, integral + plus - minus)
    return reduced


def _as_tensor(variable: Any) -> Any:
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def _frozen(variable: Any, node: Node, value: Any = None) -> Any:
    data = constant(node) if value is None else value
    is_dense = isinstance(data, np.ndarray) and node.ndim
    kind = variable.type.clone(shape=node.shape) if is_dense else variable.type
    return kind.make_constant(data.astype(variable.type.dtype))


def _frozen_copies(split: SplitModel, outputs: list[Any]) -> dict[Any, Any]:
    """Copy part of the model's graph, with constants for its data and zeros for its latents."""
    traced = split.traced
    copies = {v.rv: _frozen(v.rv, v.value, np.zeros(v.value.shape)) for v in split.latents}
    data = {rv: _frozen(rv, traced.tracer(rv)) for rv in traced.model.observed_RVs}

    def parents(variable: Any) -> list[Any]:
        inputs = variable.owner.inputs if variable.owner and variable not in copies else []
        return [v for v in inputs if v not in data]

    for variable in ordered(outputs, parents):
        if variable in copies:
            continue
        if variable.owner is not None:
            inputs = [data[v] if v in data else copies[v] for v in variable.owner.inputs]
            apply = variable.owner.clone_with_new_inputs(inputs)
            copies = dict(zip(variable.owner.outputs, apply.outputs)) | copies
        elif not isinstance(variable, SharedVariable):
            copies[variable] = variable
        elif hasattr(variable.type, "dtype"):
            copies[variable] = _frozen(variable, traced.tracer(variable))
        else:
            copies[variable] = variable.clone()
    return copies


def _log_normalizer(integrator: Integrator, coefficients: Any) -> Any:
    """Return the log integral as a function of a PyTensor vector of coefficients."""
    if arrays := integrator.program():
        # Equal programs stand for equal integrals, and so may share a key and compiled code.
        key = int.from_bytes(sha256(b"".join(a.tobytes() for a in arrays)).digest()[:7])
        variable = pt.constant(np.int64(key))
    else:
        # A shared key keeps the code cached, though nutpie takes longer to set it up.
        key, arrays = secrets.randbits(62), program.NO_PROGRAM
        variable = pytensor.shared(np.int64(key))
    return LogNormalizer(integrator, key)(variable, coefficients, *map(pt.constant, arrays))[0]


def _compute(key: Array, coefficients: Array) -> tuple[Array, Array]:
    """Return both outputs. Where the integral fails the density is zero, as in PyMC."""
    [value], [gradient] = _INTEGRATORS[int(key)].gradient(coefficients[None])
    if not np.isfinite(value):
        return np.array(-np.inf), np.zeros(len(coefficients))
    return np.array(value), np.ascontiguousarray(gradient)


class LogNormalizer(Op):
    """Maps a key, coefficients and a `Program` to the log integral and its gradient.

    Compiled code runs the program. Where that is absent or has lost digits, it calls back to the
    integrator that has the key.
    """

    def __init__(self, integrator: Integrator, key: int) -> None:
        self.integrator, self.key = _INTEGRATORS.setdefault(key, integrator), key

    def __reduce__(self) -> tuple:
        return LogNormalizer, (self.integrator, self.key)

    def make_node(self, key: Any, coefficients: Any, *arrays: Any) -> Apply:
        """Declare the two outputs."""
        return Apply(self, [key, coefficients, *arrays], [pt.dscalar(), coefficients.type()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        """Compute both outputs."""
        outputs[0][0], outputs[1][0] = _compute(*inputs[:2])

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        """Use the second output. Second derivatives are not available."""
        derivatives = [DisconnectedType()() for _ in inputs]
        if isinstance(cotangents[1].type, DisconnectedType):
            derivatives[1] = cotangents[0] * outputs[1]
        else:
            derivatives[1] = grad_not_implemented(self, 1, inputs[1])
        return derivatives

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Only the coefficients have derivatives."""
        return [[k == 1] * 2 for k in range(len(node.inputs))]


@register_funcify_and_cache_key(LogNormalizer)
def _(op: LogNormalizer, **kwargs: Any) -> tuple[Any, str]:
    run = numba.njit(program.run, error_model="numpy")

    @numba.njit
    def integrate(key: Array, coefficients: Array, *arrays: Array) -> tuple[Array, Array]:
        found, error, slopes = run(coefficients, *arrays)
        if np.isfinite(found) and error < TOLERANCE:
            return np.array(found), slopes
        with numba.objmode(value=_SCALAR, gradient="float64[::1]"):
            value, gradient = _compute(key, coefficients)
        return value, gradient

    source = Path(__file__).read_bytes() + Path(program.__file__).read_bytes()
    return integrate, sha256(source).hexdigest()
