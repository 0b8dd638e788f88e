"""The dense precision matrix of a problem, from one pass over its rows."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.precision.products import (
    Pairs,
    PanelProducts,
    Rounding,
    Side,
    require_finite,
    symmetric,
)
from pymc_lgs.precision.sparse import SparseSum
from pymc_lgs.problem.fixed import AffineMap, Block, Part, Problem, consecutive_columns, mixed
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory

# A block whose plain product takes fewer flops is not worth taking apart.
_SMALL_FLOPS = 2**18


class NormalEquations(NamedTuple):
    """The blocks' log density as ``-(z @ precision @ z + squares) / 2 + shift @ z``.

    Only the lower triangle of `precision` is meaningful.
    """

    precision: Array
    shift: Array
    squares: float
    rounding: Rounding


def normal_equations(problem: Problem) -> NormalEquations:
    """Multiply out the blocks of a problem."""
    size = problem.size
    require_dense_memory(size)
    # The offsets are one more column, whose latent is the number 1.
    total = np.zeros((size + 1, size + 1))
    rounding = Rounding(np.zeros(size + 1), np.zeros(size + 1))
    small_rows = 0
    for block in problem.blocks:
        rows = block.residual.matrix.shape[0]
        if rows * (size + 1) * (size + 16) > _SMALL_FLOPS:
            _add_large(total, rounding, block)
        elif rows:
            _add_small(total, rounding.magnitude, block)
            small_rows += rows
    require_finite(total.diagonal())
    magnitude = np.maximum(rounding.magnitude, total.diagonal())[:size]
    rounding = Rounding(magnitude, rounding.terms[:size] + small_rows)
    return NormalEquations(total[:size, :size], -total[size, :size], total[size, size], rounding)


def add_pairs(lower: Array, pairs: Pairs) -> None:
    """Add off-diagonal entries to a dense lower triangle."""
    row, column, value = pairs
    np.add.at(lower, (np.maximum(row, column), np.minimum(row, column)), value)


def _add_small(total: Array, magnitude: Array, block: Block) -> None:
    left = _with_offset(block.residual)
    weighted = left.T * block.weights
    if block.partner is None:
        product = weighted @ left
    else:
        product = weighted @ _with_offset(block.partner)
        product = (product + product.T) / 2
    total += product
    magnitude += np.abs(product.diagonal())


def _with_offset(affine: AffineMap) -> Array:
    matrix, offset = affine
    plain = len(matrix.parts) == 1 and matrix.parts[0].mixing is None
    values = matrix.parts[0].values if plain else None
    dense = values if isinstance(values, np.ndarray) else matrix.toarray()
    return np.concatenate((dense, offset[:, None]), axis=1, dtype=float)


def _add_large(total: Array, rounding: Rounding, block: Block) -> None:
    sides = [_split(side) for side in (block.residual, block.partner) if side is not None]
    scattered = SparseSum(len(total))
    if (products := scattered.add_sparse_parts(sides, block.weights)) is not None:
        _add_panel_products(total, products)
        products.record(rounding)
    if all(matrix is not None for _, matrix in sides):
        total.flat[:: len(total) + 1] += scattered.diagonal
        add_pairs(total, Pairs.joined(scattered.pieces))
        for overall, own in zip(rounding, scattered.rounding):
            overall += own


def _split(affine: AffineMap) -> Side:
    (panels, scattered), size = affine.matrix.split(), affine.matrix.shape[1]
    if affine.offset.any():
        last = sparse.csr_array((np.ones(1), np.array([size]), np.arange(2)), (1, size + 1))
        panels.insert(0, Part(affine.offset[:, None], last))
    return panels, scattered


def _add_panel_products(total: Array, products: PanelProducts) -> None:
    mixings = [mixing for _, mixing in products.panels]
    segments, touched = products.segments, products.touched
    for k, (mixing, segment) in enumerate(zip(mixings, segments)):
        own = products.inner[segment, segment]
        # Shifting and scaling keep a lower triangle in the lower triangle.
        if mixing is not None and (run := consecutive_columns(mixing)) is not None:
            own *= mixing.data
            own *= mixing.data[:, None]
            total[run, run] += own
        else:
            rows, columns, product = _mixed_twice(
                own if mixing is None else symmetric(own), mixing, mixing
            )
            total[rows, columns] += product
        for earlier, before in zip(mixings[:k], segments):
            rows, columns, product = _mixed_twice(products.inner[segment, before], mixing, earlier)
            total[rows, columns] += product
            total[columns, rows] += product.T
        if len(touched):
            columns, product = mixed(products.cross[:, segment], mixing)
            total[touched, columns] += product
            total[columns, touched] += product.T


def _mixed_twice(
    inner: Array, left: sparse.csr_array | None, right: sparse.csr_array | None
) -> tuple[slice, slice, Array]:
    """Return where ``left.T @ inner @ right`` is not zero, and its values there."""
    columns, half = mixed(inner, right)
    rows, product = mixed(half.T, left)
    return rows, columns, product.T


def require_dense_memory(size: int) -> None:
    """Refuse a dense factorisation that cannot fit."""
    require_memory(
        3 * size**2,
        f"The dense precision of {size:,} latents",
        "Use fewer latents, or a sparse or low-rank form of the model such as `pm.gp.HSGP`.",
    )
