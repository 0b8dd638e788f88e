"""The routes from a model to its draws: when each applies, what it should cost, and how it runs.

Requirements read only the traced graph and the options, so `analyze` asks them too, and nothing
is set up for a route that they rule out.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from pymc_lgs.analysis.partition import Partition, without
from pymc_lgs.analysis.priors import require_icar_factors, require_no_point_masses
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.errors import Funnel, SamplerFailed, TooLargeError, quoted
from pymc_lgs.graph.gradient import gradients
from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import FLOAT, Node, UntraceableError, ordered, varying
from pymc_lgs.graph.ops import Opaque
from pymc_lgs.graph.scan import Loop
from pymc_lgs.inference import options
from pymc_lgs.inference.draws import Forward, traceable
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.inference.provenance import variable_draws
from pymc_lgs.inference.results import Labels, reported
from pymc_lgs.model.copies import leaving_out, with_centred_kernels
from pymc_lgs.model.traced import TracedModel
from pymc_lgs.runtime import blas, costs
from pymc_lgs.runtime.arrays import Seed
from pymc_lgs.runtime.memory import SMALLER_MATRIX, fits, require_memory

if TYPE_CHECKING:
    from pymc_lgs.inference.hyperparameters import Samplers

_log = logging.getLogger("pymc_lgs")

_FEW_COORDINATES = 20
_MOST_WITHOUT_GRADIENT = 48
_LEAST_SHARE = 0.25  # the block's size over that of many remaining variables

# These lie a little under measured peaks of memory, so that a run which fits is not refused.
_STATISTICS = 12  # for each draw, with the weights of proposals
_COPIES_OF_THETA = 2
_COPIES_OF_DATA, _COPIES_IN_A_GRADIENT, _COPIES_OF_A_FACTOR = 1.5, 2, 10


class _TooCostly(SamplerFailed):
    """Integrating takes more time or memory than it is worth, whichever sampler asks for it."""


@dataclass
class Job:
    """A call of `sample`: a root model, what `examine` found, and what has become of it so far."""

    model: pm.Model
    partition: Partition
    traced: Any
    names: Sequence[str] = ()  # to store
    settings: Mapping[str, Any] = field(default_factory=lambda: {"draws": 1, "chains": 1})
    random_seed: Seed = None  # for `pm.sample`; our own routes share `rng`, which is made from it
    declined: dict[str, str] = field(default_factory=dict)  # each route's reason
    failures: list[Exception] = field(default_factory=list)  # of the routes that were tried

    def __post_init__(self) -> None:
        try:
            self.rng = np.random.default_rng(self.random_seed)
        except (TypeError, ValueError) as error:
            raise type(error)(f"`random_seed` cannot be {self.random_seed!r}: {error}.") from None

    @cached_property
    def samplers(self) -> "Samplers":
        """The samplers of the marginal density, which share its set-up."""
        # Imported here so that an exact model's first call does not wait for them.
        from pymc_lgs.inference.hyperparameters import Samplers

        try:
            split = SplitModel(self.traced, self.partition.gaussian)
            return Samplers(split, self.names, self.rng, self.settings)
        except TooLargeError as error:
            raise _TooCostly(str(error).rstrip(".")) from None

    def inputs(self, names: Sequence[str]) -> list[Node]:
        """Return the coordinates of some variables."""
        return [self.traced.variables[name].input for name in names]

    @property
    def coordinates(self) -> int:
        """How many coordinates the remaining variables have."""
        return sum(n.size for n in self.inputs(self.partition.remaining)) if self.traced else 0

    @property
    def reason(self) -> str:
        """Why the routes so far have declined, in one line."""
        routes: dict[str, list[str]] = {}
        for name, reason in self.declined.items():
            routes.setdefault(reason, []).append(name)
        return " ".join(f"Not {' or '.join(own)}: {reason}." for reason, own in routes.items())


type Requirement = Callable[[Job], str | None]
"""Returns why a job does not meet it, or None if it does."""


class Route(NamedTuple):
    """One way to draw from a posterior."""

    name: str
    summary: str
    """What it does, and what can still go wrong once it has begun."""
    requirements: tuple[Requirement, ...]
    run: Callable[[Job], Any]
    """Returns the draws, or raises `SamplerFailed` with the reason."""
    seconds: Callable[[Job], float] | None = None
    """Predicts its time, if that is to be weighed against NUTS."""
    suits: Callable[[Job], bool] = lambda job: True
    """Whether to try it ahead of the routes that do not suit the job."""

    def applies(self, job: Job) -> bool:
        """Say whether the job meets the requirements, and note in it the first that it does not."""
        if reason := next(filter(None, (unmet(job) for unmet in self.requirements)), None):
            job.declined[self.name] = reason
        return not reason


def _readable(job: Job) -> str | None:
    if not job.model.free_RVs:
        return "the model has no free variable"
    return None if job.traced else next(iter(job.partition.reasons.values())).rstrip(".")


def _no_option_of_pymc(job: Job) -> str | None:
    names = options.needing_pymc(job.settings)
    return f"only `pm.sample` honours {quoted(names)}" if names else None


def _gaussian_or_without_data(job: Job) -> str | None:
    names = [name for name in job.partition.remaining if name not in job.partition.predictive]
    return f"the posterior is not Gaussian in {quoted(names)}" if names else None


def _worth_integrating(job: Job) -> str | None:
    latents, others = sum(n.size for n in job.inputs(job.partition.gaussian)), job.coordinates
    few = others <= _FEW_COORDINATES
    # A likelihood with an unknown covariance, as `gp.Marginal`'s is, has been integrated by hand.
    likelihoods = [term.node for term in job.traced.terms if term.role == "likelihood"]
    by_hand = any(isinstance(node.op, Cholesky) for node in varying(likelihoods))
    if not (job.partition.gaussian or (few and by_hand)):
        return "no variable can be integrated exactly"
    if not few and latents < _LEAST_SHARE * others:
        return f"only {latents} of {latents + others} coordinates can be integrated"
    return None


def _room_for_the_draws(job: Job) -> str | None:
    count = job.settings["draws"] * job.settings["chains"]
    each = _size(job.traced, job.names) + _STATISTICS + _COPIES_OF_THETA * job.coordinates
    return None if fits(count * each) else f"{count:,} draws would not fit in memory"


def _not_ruled_out(job: Job) -> str | None:
    """Another sampler would miss the neck of a funnel too, and might not show it."""
    return next((str(e) for e in job.failures if isinstance(e, Funnel | _TooCostly)), None)


def _few_enough_to_propose(job: Job) -> str | None:
    count, most = job.coordinates, _MOST_WITHOUT_GRADIENT
    return f"{count} coordinates remain, and it takes at most {most}" if count > most else None


def _differentiable(job: Job) -> str | None:
    names = job.partition.remaining
    if discrete := [name for name, n in zip(names, job.inputs(names)) if n.dtype != FLOAT]:
        return f"there is no gradient in the discrete {quoted(discrete)}"
    # Only these two operations can lack a derivative. With latents in them they are integrated.
    latents = sum(node.sources for node in job.inputs(job.partition.gaussian))
    nodes = varying([term.node for term in job.traced.terms])
    doubtful = [n for n in nodes if isinstance(n.op, Loop | Opaque) and not n.sources & latents]
    try:
        gradients([(node, node) for node in doubtful], [], job.traced.tracer)
    except UntraceableError as error:
        return str(error)
    return None


def _exactly(job: Job) -> xr.DataTree:
    found = job.partition
    traced = without(job.traced, found.predictive) if found.remaining else job.traced
    exact = Posterior(SplitModel(traced, list(traced.variables)), lasting=False)
    return exact.sample(job.settings["draws"], job.settings["chains"], job.rng, job.names)


def _by_pymc(job: Job) -> Any:
    traced, names = job.traced, job.names
    model = leaving_out(job.model, traced.predictive if traced else ())
    if traced:
        require_room_for_pymc(traced, names, job.settings)
    if later := [name for name in names if name not in model.named_vars]:
        needed = (forward := Forward(traced, later)).parents
        parents = [variable.rv.name for variable in needed] or [model.free_RVs[0].name]
        names = reported(model, [*(name for name in names if name not in later), *parents])
    own = {*model.free_RVs, *model.value_vars}
    absent = {v.name for v in (*job.model.free_RVs, *job.model.value_vars) if v not in own}
    # PyMC takes a list of seeds, but not an array.
    seed = job.random_seed.tolist() if isinstance(job.random_seed, np.ndarray) else job.random_seed
    idata = pm.sample(
        model=with_centred_kernels(model),
        random_seed=seed,
        var_names=None if names == reported(model, None) else names,
        **options.for_pymc(job.settings, absent),
    )
    if later:  # these are, or read, predictive variables
        posterior, given = idata["posterior"].to_dataset(), variable_draws(idata, traced, needed)
        shape = posterior.sizes["chain"], posterior.sizes["draw"]
        drawn = forward.draw(list(given.values()), prod(shape), job.rng)
        arrays = {name: x.reshape(*shape, *x.shape[1:]) for name, x in zip(later, drawn)}
        added = Labels(traced).tree(arrays, {})["posterior"].to_dataset()
        added = added.drop_vars(list(posterior.coords), errors="ignore")
        idata["posterior"] = posterior.assign(added)[job.names]
    return idata


def require_room_for_pymc(
    traced: TracedModel, names: Sequence[str], settings: Mapping[str, Any]
) -> None:
    """Raise `TooLargeError` unless `pm.sample` fits: nutpie ends the process where it does not."""
    nodes = ordered([term.node for term in traced.terms], lambda node: node.inputs)
    if largest := max(nodes, key=_working_floats, default=None):
        what = f"`pm.sample` on a density with an array of shape {largest.shape}"
        require_memory(_working_floats(largest), what, SMALLER_MATRIX)
    if settings.get("trace") is None:  # another backend may keep its draws on disk
        draws, chains, stored = settings["draws"], settings["chains"], _size(traced, names)
        tune = costs.NUTS_TUNING if settings.get("tune") is None else settings["tune"]
        # PyMC holds the warm-up too, and copies the draws at the end.
        require_memory(
            chains * (tune + 2 * draws) * (stored + _STATISTICS),
            f"Sampling {chains * draws:,} draws of {stored:,} values by `pm.sample`",
            "Ask for fewer draws, or choose `var_names`.",
        )


def _working_floats(node: Node) -> float:
    if node.op is None:
        return _COPIES_OF_DATA * getattr(node.value, "nbytes", 0) / 8
    if node.op.may_be_view:
        return 0
    is_factor = node.sources and isinstance(node.op, Cholesky)
    return node.size * (_COPIES_OF_A_FACTOR if is_factor else _COPIES_IN_A_GRADIENT)


def _size(traced: TracedModel, names: Sequence[str]) -> int:
    """Return the number of elements in those of the variables whose shape can be traced."""
    return sum(node.size for node in traceable(traced, names).values())


_OURS = (_no_option_of_pymc, _readable)
_MARGINAL = (*_OURS, _not_ruled_out, _worth_integrating, _room_for_the_draws)
_HANDS_OVER = (
    "It hands over if its checks fail, if the integral would not fit in memory, or if NUTS is "
    "predicted to be faster."
)

ROUTES = (
    Route(
        "exact",
        "Draws independently from the posterior.",
        (*_OURS, _gaussian_or_without_data),
        _exactly,
    ),
    Route(
        "independence",
        f"Draws the remaining variables from a proposal fitted to their density. {_HANDS_OVER}",
        (*_MARGINAL, _few_enough_to_propose),
        lambda job: job.samplers.by_independence(),
        lambda job: job.samplers.independence_seconds(),
        suits=lambda job: job.coordinates <= _FEW_COORDINATES,
    ),
    Route(
        "marginal HMC",
        f"Draws the remaining variables by Hamiltonian Monte Carlo on their density. {_HANDS_OVER}",
        (*_MARGINAL, _differentiable),
        # A shape that has defeated another sampler gets no benefit of the doubt.
        lambda job: job.samplers.by_hamiltonian(may_diverge=not job.failures),
        lambda job: job.samplers.hamiltonian_seconds(),
    ),
)
"""Our own routes, in the order in which they are tried."""

FALLBACK = Route("pm.sample", "Hands the model to PyMC.", (), _by_pymc)
"""The route that takes whatever the others decline."""


def candidates(job: Job) -> list[Route]:
    """Return our routes in the order for this job, or raise if no sampler would be right."""
    if job.traced and _gaussian_or_without_data(job):
        require_icar_factors(job.traced)
        if job.settings.get("step") is None:  # a step method of the user's may visit them
            require_no_point_masses(job.traced)
    return sorted(ROUTES, key=lambda route: not route.suits(job))


def run(job: Job) -> Any:
    """Return the draws of the first route that applies and passes its checks."""
    for route in candidates(job):
        if not route.applies(job):
            continue
        try:
            with blas.at_most(options.thread_limit(job.settings)):
                if route.seconds and job.samplers.nuts_is_faster(route.seconds(job)):
                    raise _TooCostly("NUTS on the original model is predicted to be faster")
                return _labelled(route.run(job), route, job)
        except (SamplerFailed, UntraceableError) as error:
            _log.info("Leaving the route '%s': %s.", route.name, error)
            job.declined[route.name] = str(error)
            job.failures.append(error.with_traceback(None))
    vars(job).pop("samplers", None)  # PyMC may need their memory
    _log.info("Calling `pm.sample`. %s", job.reason)
    return _labelled(FALLBACK.run(job), FALLBACK, job)


def _labelled(idata: Any, route: Route, job: Job) -> Any:
    if isinstance(idata, xr.DataTree):
        attrs = idata["posterior" if job.settings["draws"] else "warmup_posterior"].attrs
        attrs["route"] = route.name
        if route is FALLBACK or job.failures:
            attrs["route_reason"] = job.reason
    return idata
