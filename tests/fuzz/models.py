"""Compose a whole random model."""

import warnings

import numpy as np
from pymc.exceptions import ImputationWarning

from tests.fuzz import distributions, twists
from tests.fuzz.draft import Draft, Free
from tests.fuzz.operations import ARITHMETIC, INDEXING, MOVES, SUMS
from tests.fuzz.parameters import coefficient, hyperparameter
from tests.fuzz.potentials import POTENTIALS
from tests.fuzz.products import PRODUCTS
from tests.fuzz.recurrences import RECURRENCES
from tests.fuzz.shaping import as_vector, at_most, broadcast, companion
from tests.fuzz.twin import Twin, fixed, product

_FAMILIES = [ARITHMETIC] * 4 + [INDEXING, MOVES, SUMS, PRODUCTS] * 3 + [RECURRENCES]


def random_model(random, size, hyperparameters, twisted):
    """Return the finished draft of a model that has at most one twist."""
    draft = Draft(random, size, hyperparameters)
    twist = None
    if twisted:
        twist = draft.step(["in a mean"] * 4 + ["in a hierarchy", "prior", "noise", "potential"])
    with draft.model, warnings.catch_warnings():
        warnings.simplefilter("ignore", ImputationWarning)
        warnings.filterwarnings("ignore", "The same einsum subscript")
        for _ in range(draft.integer(1, 3 - (twist in ("in a hierarchy", "prior")))):
            _add_latent(draft, distributions.PRIORS)
        if twist == "in a hierarchy":
            _add_latent(draft, [distributions.normal, distributions.mv_normal], bent=True)
        if twist == "prior":
            _add_latent(draft, twists.PRIORS)

        mean = _expression(draft, bent=twist == "in a mean")
        if hyperparameters and not draft.hyperparameters:
            mean = mean * hyperparameter(draft, "positive")
        _observe(draft, mean, twists.LIKELIHOODS if twist == "noise" else distributions.LIKELIHOODS)
        if draft.one_in(4):
            _observe(draft, _expression(draft), distributions.LIKELIHOODS)
        if draft.one_in(4):
            draft.step(POTENTIALS)(draft, _expression(draft))
        if twist == "potential":
            draft.step(twists.POTENTIALS)(draft, _expression(draft))

        if not hyperparameters and draft.one_in(3):
            draft.record(_expression(draft))
        if not hyperparameters and draft.one_in(8):
            draft.nonlinear.add(
                draft.record(twists.bend(draft, companion(draft, ()))).symbolic.name
            )
    return draft


def _expression(draft, bent=False):
    # The newest entry is favoured, so that hierarchies are deep and reach the data.
    x = draft.pick(draft.pool[-1], *draft.pool) if draft.one_in(2) else draft.pool[-1]
    families = [draft.pick(*_FAMILIES) for _ in range(draft.integer(0, 4))]
    if bent:
        families.insert(draft.integer(0, len(families)), twists.OPERATIONS)
    for family in families:
        x = draft.step(family)(draft, x)
        draft.recipe.append(x.shape)
        x = at_most(draft, x if x.ndim <= 3 else x.ravel(), draft.size.most_elements)
        if draft.one_in(6):
            x = draft.record(x)
        if draft.one_in(3):
            draft.pool.append(x)
    return x


def _add_latent(draft, priors, bent=False):
    used = sum(free.dimension for free in draft.free.values())
    most = max(min(draft.size.most_free, 2 * draft.size.most_free - used), 6)
    if bent or (draft.pool and draft.one_in(2)):
        centre = at_most(draft, _expression(draft, bent), most)
    else:
        shape = draft.shape(most)
        centre = coefficient(draft, shape)
        centre = centre if centre.shape == shape else broadcast(centre, shape)
    prior, name = draft.step(priors), draft.name("z")
    distribution = prior(draft, centre)
    distribution.make(name)
    x = draft.declare(name, distribution.support)
    draft.add_term(distribution.density, x, *distribution.operands)
    draft.recipe.append(f"{name}{x.shape}\n")
    if prior is distributions.flat_prior:
        _identify(draft, x)
    draft.pool.append(x)


def _identify(draft, x):
    """Observe a variable with a flat prior through a map of full rank."""
    if x.size < 50 and draft.one_in(2):
        rows = 2 * x.size + draft.length(draft.size.most_elements)
        x = product("ij,j->i", lambda a, x: a @ x, draft.noise((rows, x.size)), as_vector(x))
    mean = x + companion(draft, x.shape) if draft.pool else x
    _observe(draft, mean, [distributions.normal], complete=True)


def _observe(draft, centre, likelihoods, complete=False):
    likelihood, name = draft.step(likelihoods), draft.name("y")
    distribution = likelihood(draft, centre)
    data = np.array(draft.rng.standard_normal(distribution.support.shape))
    if likelihood is distributions.log_normal:
        data = np.exp(data)
    imputable = likelihood in distributions.IMPUTABLE and data.size > 1 and not complete
    if imputable and draft.one_in(6):
        value = _observe_partly(draft, name, distribution, data)
    else:
        distribution.make(name, observed=draft.data(data).symbolic if draft.one_in(2) else data)
        value = fixed(data)
    draft.add_term(distribution.density, value, *distribution.operands)
    draft.recipe.append(f"{name}{data.shape}\n")


def _observe_partly(draft, name, distribution, data):
    missing = np.zeros(data.shape, bool)
    missing.flat[draft.rng.permutation(data.size)[: 1 + min(data.size // 4, 20)]] = True
    distribution.make(name, observed=np.where(missing, np.nan, data))
    imputed = draft.declare(f"{name}_unobserved", Free((int(missing.sum()),)))

    def completed(points):
        values = np.repeat(data[..., None], imputed(points).shape[-1], axis=-1)
        values[missing] = imputed(points)
        return values

    draft.recipe.append("with missing values")
    draft.deterministics[name] = Twin(draft.model[name], completed, data.shape)
    return draft.deterministics[name]
