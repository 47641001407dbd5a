"""Turn the forms of per-example gradients into the kernels' `Operands`."""

from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.sums import duplicate_representatives
from infometric.engine.gradients import (
    EmbeddingGradient,
    Gradient,
    GradientSum,
    LinearGradient,
    RoutedGradient,
)
from infometric.engine.kernels.operands import Lookup, Operands

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# A smaller or thinner matrix would leave nearly all of a tile empty.
_MIN_ELEMENTS = 1024
_MIN_SIDE = 4

_LARGEST_IN_FLOAT16 = 2**15  # which cannot round to infinity


def operands_of(gradient: Gradient) -> Operands | None:
    """The same gradients as operands, or None if the kernels cannot take them or would be slower."""
    if isinstance(gradient, RoutedGradient):
        return _routed(gradient)

    parts = gradient.parts if isinstance(gradient, GradientSum) else (gradient,)
    products = [part for part in parts if isinstance(part, LinearGradient)]
    lookups = [part for part in parts if isinstance(part, EmbeddingGradient)]
    if len(products) + len(lookups) < len(parts):
        return None

    operands = _products(products) if products else None
    if operands is None or not lookups:
        return operands
    tables = {(1, lookup.num_rows, lookup.alignment, lookup.values.dtype) for lookup in lookups}
    return (
        replace(operands, lookup=_lookup(lookups)) if tables == {(*operands.shape, torch.float32)} else None
    )


def _products(products: list[LinearGradient]) -> Operands | None:
    """A sum of products, which is one product over all their positions."""
    terms = [_expanded(*product.factors) for product in products]
    if len({(term.shape, term.rows.dtype) for term in terms}) > 1 or not all(map(_suits_kernels, terms)):
        return None

    operands = terms[0]
    if len(terms) > 1:
        rows = torch.cat([term.rows for term in terms], 3)
        operands = Operands(rows, torch.cat([term.columns for term in terms], 3))
    if operands.rows.dtype != torch.float32 or not all(product.in_float16 for product in products):
        return operands

    # A float16 model's gradients are upcast, to undo the scaling of its backward pass.
    rows, row_scales = _to_float16(operands.rows)
    columns, column_scales = _to_float16(operands.columns)
    operands = _expanded(rows, columns)
    return replace(operands, scales=(row_scales * column_scales).expand(operands.rows.shape[:2]))


def _routed(gradient: RoutedGradient) -> Operands | None:
    leading = (len(gradient.grad_output), len(gradient.examples), gradient.matrices)
    grad_output = gradient.grad_output[:, None, None].expand(*leading, -1, -1)
    input = gradient.input.expand(*leading, -1, -1)
    operands = Operands(input, grad_output) if gradient.transposed else Operands(grad_output, input)
    if not _suits_kernels(operands):
        return None

    # A matrix's last example ends where the next matrix's first one starts, so the rows of offsets overlap.
    batch_size = gradient.batch_size
    keys = torch.arange(gradient.matrices * batch_size + 1, device=input.device)
    offsets = torch.searchsorted(gradient.device_keys, keys).unfold(0, batch_size + 1, batch_size)
    return replace(operands, offsets=offsets[:, gradient.examples.start : gradient.examples.stop + 1])


def _lookup(lookups: list[EmbeddingGradient]) -> Lookup:
    """A sum of look-ups in one table, with the vectors of a row that an example repeats added up."""
    joined = lookups[0]
    if len(lookups) > 1:
        values = torch.cat([lookup.values for lookup in lookups], 2)
        joined = replace(joined, values=values, index=torch.cat([lookup.index for lookup in lookups], 1))

    index = joined.index.long()
    slots = index.new_full((len(index), joined.num_rows), -1, dtype=torch.int32)
    slots.scatter_(1, index, duplicate_representatives(joined.index).int())
    return Lookup(joined.coalesced().values, slots)


def _expanded(rows: Tensor, columns: Tensor) -> Operands:
    """Operands from two factors, of which one may be shared by the directions."""
    leading = (max(len(rows), len(columns)), *rows.shape[1:4])
    return Operands(rows.expand(*leading, -1), columns.expand(*leading, -1))


def _suits_kernels(operands: Operands) -> bool:
    _, height, width = operands.shape
    dtype = operands.rows.dtype
    is_large = height * width >= _MIN_ELEMENTS and min(height, width) >= _MIN_SIDE
    return is_large and operands.rows.numel() > 0 and dtype in _DTYPES and operands.columns.dtype == dtype


def _to_float16(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Divide each direction's and example's part by a scale ``(K or 1, B)``, to fit float16."""
    if factor.stride(0) == 0:
        factor = factor[:1]
    largest = torch.linalg.vector_norm(factor, torch.inf, dim=(2, 3, 4))
    scales = largest.div_(_LARGEST_IN_FLOAT16).clamp_min_(torch.finfo(factor.dtype).tiny)
    narrow = factor.new_empty(factor.shape, dtype=torch.float16)
    return torch.div(factor, scales[:, :, None, None, None], out=narrow), scales
