"""Change the variables of a family, so that its sums of squares keep their digits."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.family import Family
from pymc_lgs.solvers.parametric.form import CONSTANT, DenseProduct, Entries, Form


class Basis(NamedTuple):
    """The substitution ``z = origin + axes @ d``. None stands for zero and for the identity."""

    origin: Array | None = None
    axes: Array | None = None

    def then(self, axes: Array) -> "Basis":
        """Follow this substitution by ``d = axes @ e``."""
        return Basis(self.origin, axes if self.axes is None else self.axes @ axes)

    def log_jacobian(self) -> float:
        """Return what to add to a log integral over ``d`` to get that over ``z``."""
        return 0.0 if self.axes is None else float(np.linalg.slogdet(self.axes)[1])

    def restore(self, draws: Array) -> Array:
        """Map rows of ``d`` to rows of ``z``. `draws` may be overwritten."""
        if self.axes is not None:
            draws = draws @ self.axes.T
        if self.origin is not None:
            draws += self.origin
        return draws

    def substituted(self, family: Family) -> Family:
        """Return the same log density as a function of ``d``."""
        blocks = tuple(
            block._replace(
                residual=self._form(block.residual),
                partner=None if block.partner is None else self._form(block.partner),
            )
            for block in family.blocks
        )
        return replace(family, blocks=blocks, remainder=self._form(family.remainder))

    def _form(self, form: Form) -> Form:
        products = [each._replace(inner=self._form(each.inner)) for each in form.products]
        is_latent = form.entries.column != CONSTANT
        latent, pieces = form.entries.take(is_latent), [form.entries.take(~is_latent)]
        if self.origin is not None:
            offsets = latent.value * self.origin[latent.column]
            pieces.append(latent._replace(column=np.full(len(offsets), CONSTANT), value=offsets))
        if self.axes is None:
            pieces.append(latent)
        else:
            every = np.arange(len(self.axes))
            identity = Form(len(every), Entries(every, every, np.ones(len(every))))
            ids = latent.coefficient_ids()
            for each in np.unique(ids):
                products.append(DenseProduct(latent.take(ids == each), self.axes, identity))
        return Form(form.rows, Entries.joined(pieces), tuple(products))
