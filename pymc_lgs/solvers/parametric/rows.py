"""Inspect the blocks of a family, and split them by rows."""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.family import FamilyBlock
from pymc_lgs.solvers.parametric.form import Entries, Form


def forms_of(block: FamilyBlock) -> tuple[Form, ...]:
    """Return the residual, and the partner if there is one."""
    return (block.residual,) if block.partner is None else (block.residual, block.partner)


def columns_in(form: Form) -> Array:
    """Return the distinct columns of a form's entries, those inside its products included."""
    inside = [columns_in(product.inner) for product in form.products]
    return np.unique(np.concatenate([form.entries.column, *inside]))


def rows_with_products(block: FamilyBlock) -> Array:
    """Mark the rows that a dense product contributes to."""
    marked = np.zeros(block.residual.rows, bool)
    for form in forms_of(block):
        for product in form.products:
            marked[product.select.row] = True
    return marked


def block_rows(block: FamilyBlock, kept: Array) -> FamilyBlock:
    """Return the block of the rows that the mask `kept` marks. Dense matrices are shared."""
    if kept.all():
        return block
    weights, coefficient = (
        np.asarray(each)[kept] if np.ndim(each) else each
        for each in (block.weights, block.coefficient)
    )
    partner = None if block.partner is None else _form_rows(block.partner, kept)
    return FamilyBlock(_form_rows(block.residual, kept), weights, coefficient, partner)  # type: ignore[arg-type]


def _form_rows(form: Form, kept: Array) -> Form:
    position = np.cumsum(kept) - 1

    def restricted(entries: Entries) -> Entries:
        entries = entries.take(kept[entries.row])
        return entries._replace(row=position[entries.row])

    products = (product._replace(select=restricted(product.select)) for product in form.products)
    used = tuple(product for product in products if len(product.select.row))
    return Form(int(kept.sum()), restricted(form.entries), used)
