"""The exact posterior of a model that is Gaussian throughout."""

import threading
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.errors import NotConjugateError, quoted
from pymc_lgs.factors.dense import pivoted_root
from pymc_lgs.gaussian import Gaussian, Layout
from pymc_lgs.graph import ops
from pymc_lgs.graph.degree import Degrees
from pymc_lgs.graph.node import Node
from pymc_lgs.graph.trace import RANDOM
from pymc_lgs.inference import absorbed, storage
from pymc_lgs.inference.draws import Recorder, record_exact, require_counts
from pymc_lgs.inference.prior_mass import log_prior_mass
from pymc_lgs.inference.results import Labels, reported, summary_table
from pymc_lgs.inference.solving import NO_THETA, solved
from pymc_lgs.inference.updating import History, updated
from pymc_lgs.model.traced import UnreadableModelError
from pymc_lgs.newdata.labels import as_index, positions
from pymc_lgs.runtime.arrays import Seed
from pymc_lgs.runtime.checksums import Checksums
from pymc_lgs.runtime.process import public


@public
class Posterior:
    """The joint Gaussian posterior of a model's free variables.

    ``post[name]`` is the `Gaussian` of a free variable or of a Deterministic that is affine in
    them. Later changes to the model do not affect it. It can be pickled, and shared by threads.

    Attributes
    ----------
    names : list of str
        The free variables.
    log_normalizer : float
        The log integral of the model's density exactly as PyMC defines it. With flat coefficients
        this is the REML or diffuse likelihood.
    method : str
        The factorisation that was chosen.
    """

    def __init__(
        self, split: SplitModel, history: History | None = None, *, lasting: bool = True
    ) -> None:
        self._solved = solved(split)
        split, self._solution = self._solved.split, self._solved.solution
        self._split, self._traced, self._history = split, split.traced, history
        # One that lasts must be traced from a `Snapshot`. Others are spared the pass over the data.
        model = self._traced.model
        self._checksums = model.checksums() if lasting else Checksums()
        self._forgotten = history.forgotten if history else frozenset()
        self._model = model.without(self._forgotten) if history else model
        self._labels = Labels(self._traced, self._model)
        self._lock = threading.RLock()  # the traced graph grows as it is asked for more
        self._gaussians: dict[str, Gaussian] = {}
        self.names = list(split.gaussian)
        self.method: str = self._solution.method
        self.log_normalizer = float(self._solution.log_normalizer + split.evaluate(NO_THETA)[0][0])
        if not np.isfinite(self.log_normalizer):
            raise split.not_finite()

    @cached_property
    def log_evidence(self) -> float:
        """The log probability of the data, log p(y). An improper prior raises a ValueError."""
        self._checksums_for(self.names).check()
        with self._lock:
            return self.log_normalizer - log_prior_mass(self._split, NO_THETA[0])

    def __getitem__(self, name: str) -> Gaussian[xr.DataArray]:
        with self._lock:
            if name not in self._gaussians:
                node = self._affine(name)
                layout = self._labels.layout(name, node.shape)
                self._gaussians[name] = self._gaussian([name], node, layout)
            return self._gaussians[name]

    def __contains__(self, name: str) -> bool:
        try:
            self._affine(name)
        except (KeyError, NotConjugateError):
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return (name for name in reported(self._model, None) if name in self)

    def joint(self, *names: str) -> Gaussian[xr.DataArray]:
        """Return the joint distribution of several variables.

        Parameters
        ----------
        *names : str
            Free variables or affine Deterministics. Defaults to all the free variables.

        Returns
        -------
        Gaussian
            Of one vector: each variable's elements in C order, one variable after another.
        """
        names = names or tuple(self.names)
        nodes = [self._affine(name) for name in names]
        size = sum(node.size for node in nodes)
        with self._lock:
            node = ops.take(np.arange(size), *nodes)
            return self._gaussian(names, node, Layout((size,), ("element",)))

    def summary(
        self, var_names: Sequence[str] | None = None, ci_prob: float = 0.89
    ) -> pd.DataFrame:
        """Return the mean, sd and central interval of each element.

        Parameters
        ----------
        var_names : sequence of str, optional
            Defaults to the free variables and the affine Deterministics.
        ci_prob : float
            The probability of the interval.

        Returns
        -------
        pandas.DataFrame
            With rows and columns named as in ``az.summary``.
        """
        names = list(self) if var_names is None else reported(self._model, var_names)
        return summary_table([self[name] for name in names], ci_prob)

    def sample(
        self,
        draws: int = 1000,
        chains: int = 4,
        random_seed: Seed = None,
        var_names: Sequence[str] | None = None,
    ) -> xr.DataTree:
        """Return independent draws, as `pm.sample` would return its own.

        Parameters
        ----------
        draws, chains : int
            The shape of the sample.
        random_seed : int or numpy.random.Generator, optional
            The same seed gives the same draws.
        var_names : sequence of str, optional
            Defaults to all free variables and Deterministics, nonlinear ones too.

        Returns
        -------
        xarray.DataTree
        """
        require_counts(draws=draws, chains=chains)
        self._checksums.check()
        began, rng, count = time.perf_counter(), np.random.default_rng(random_seed), draws * chains
        with self._lock:
            recorder = Recorder(self._split, reported(self._model, var_names), count, rng)
            needed = self._split.plan(recorder.needs)()
        record_exact(recorder, self._solution, needed, count, rng)
        return self._labels.tree(
            recorder.result(chains, draws),
            {"diverging": np.zeros((chains, draws), bool)},
            route="exact",
            sampling_time=time.perf_counter() - began,
            tuning_steps=0,
        )

    def update(
        self, data: Mapping[str, Any], coords: Mapping[str, Any] | None = None
    ) -> "Posterior":
        """Return the posterior after one more batch of rows. This one is not altered.

        The result equals one fit to all the data, evidence included, and its cost does not depend
        on the rows already seen. It no longer has the Deterministics that depend on the rows.

        Parameters
        ----------
        data : mapping
            The batch: a value for each `pm.Data` that has rows, the observed one included.
            Indices refer to `coords` where that has their dimension, or else to the labels of
            this posterior.
        coords : mapping, optional
            The labels that the batch uses, by dimension. New ones are added after the known ones.

        Returns
        -------
        Posterior

        Raises
        ------
        ValueError
            If the batch is not just more rows that are independent given the latents.
        """
        self._checksums.check()
        with self._lock:
            split, history = updated(self._traced, self._seen, data, coords)
        return Posterior(split, history)

    def as_prior(self, *names: str, name: str = "carried") -> dict[str, Any]:
        """Add variables to the enclosing ``with pm.Model()``, with this joint distribution.

        Parameters
        ----------
        *names : str
            Free variables or affine Deterministics. Defaults to all the free variables.
        name : str
            For the one free variable that is added: standard normals, of which the others are
            Deterministics. This form also holds a singular distribution, such as a zero sum.

        Returns
        -------
        dict of str to TensorVariable
            With their dims. Labels that the new model already has decide the order.
        """
        names = tuple(dict.fromkeys(names or self.names))
        means = [self[variable].mean for variable in names]
        return _declare(means, self.joint(*names), self._model.dim_lengths, name)

    @contextmanager
    def opened(self) -> Iterator[tuple[SplitModel, frozenset[str]]]:
        """Lend the library the density, and the names whose rows an update has dropped."""
        self._checksums.check()
        with self._lock:
            yield self._split, self._forgotten

    def __reduce__(self) -> tuple:
        self._checksums.check()
        with self._lock:
            return posterior_from_record, storage.stored(self._split, self._history and self._seen)

    @cached_property
    def _seen(self) -> History:
        return History.of(self._solved, self._history)

    def __repr__(self) -> str:
        return f"Posterior of {quoted(self.names)} (log normalizer {self.log_normalizer:.6g})"

    def _gaussian(self, names: Sequence[str], node: Node, layout: Layout) -> Gaussian:
        checksums = self._checksums_for(names)
        checksums.check()
        return self._solved.gaussian(node, layout)._checking(checksums)

    def _checksums_for(self, names: Sequence[str]) -> Checksums:
        """Return what reading some variables must check. A few latents need only their factor."""
        variables = [self._traced.variables.get(name) for name in names]
        plain = all(v is not None and not v.has_own_coordinates for v in variables)
        return self._checksums.for_factor(len(self._solution.mean)) if plain else self._checksums

    def _affine(self, name: str) -> Node:
        if name in self._forgotten:
            raise KeyError(
                f"'{name}' depends on the rows, which an updated posterior does not keep. "
                "`lgs.predictive` gives it for any rows."
            )
        known = reported(self._model, None)
        if name not in known:
            raise KeyError(
                f"'{name}' is no free variable or Deterministic: there are {quoted(known)}."
            )
        try:
            with self._lock:
                node = self._traced.node(name)
            if not (node.sources & RANDOM or Degrees(self._split.latent_bits).faults(node, 1)):
                return node
        except UnreadableModelError:
            pass
        raise NotConjugateError(
            f"'{name}' is not affine in the free variables, so it is not Gaussian. "
            "`.sample()` returns exact draws of it."
        )


@public
def posterior_from_record(model: bytes, record: Mapping[str, Any]) -> Posterior:
    """Rebuild a pickled `Posterior`. It is `pickle.load` that calls this.

    Parameters
    ----------
    model : bytes
        A pickle of the model's graph and data.
    record : mapping
        The version of the format, and what else the posterior depends on, as plain arrays.

    Returns
    -------
    Posterior

    Raises
    ------
    ValueError
        If this version of the library cannot read the record.
    """
    return Posterior(*storage.restored(model, record))


# Pickles name a function by its module, and this one will stay wherever the code moves.
posterior_from_record.__module__ = "pymc_lgs"


def _loaded(*arguments: Any) -> Posterior:
    """Pickles of version 0.2.0 call this, by this name in this module."""
    return posterior_from_record(*absorbed.migrated(*arguments))


def _declare(
    means: Sequence[xr.DataArray], joint: Gaussian, labelled: Container[str], name: str
) -> dict[str, Any]:
    """Add ``mean + root @ z`` to the enclosing model, as one Deterministic for each mean.

    `labelled` lists the dims that the source model named, and `name` is that of ``z``.
    """
    model = pm.modelcontext(None)
    ends = np.cumsum([mean.size for mean in means])
    places = [
        _in_order_of(model, mean.copy(data=np.arange(end - mean.size, end).reshape(mean.shape)))
        for mean, end in zip(means, ends)
    ]
    # A root that does not go through the covariance keeps twice the digits.
    root = pivoted_root(joint.cov) if (lower := joint._cholesky()) is None else lower
    vector = joint.mean.to_numpy() + pt.dot(root, pm.Normal(name, shape=root.shape[1]))
    variables = {}
    for where in places:
        dims = [dim if dim in labelled else None for dim in where.dims]
        for dim in filter(None, dims):
            if dim not in model.dim_lengths:
                model.add_coord(dim, where.indexes[dim])
        variables[str(where.name)] = pm.Deterministic(
            where.name, vector[where.to_numpy()], dims=dims if any(dims) else None
        )
    return variables


def _in_order_of(model: Any, array: xr.DataArray) -> xr.DataArray:
    """Return the elements that have the model's labels, where it already has the dimension."""
    for dim in array.dims:
        if (labels := model.coords.get(dim)) is not None:
            found = positions(as_index(labels), as_index(array.indexes[dim]), f"'{dim}'")
            if unknown := [str(label) for label, at in zip(labels, found) if at < 0]:
                raise ValueError(
                    f"The posterior of '{array.name}' has no '{dim}' labelled {quoted(unknown)}. "
                    "`Posterior.update` adds new labels."
                )
            array = array.isel({dim: found})
    return array
