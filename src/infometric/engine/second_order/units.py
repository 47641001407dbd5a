"""Store the diagonal of each example's Fisher or Hessian compactly, by output unit where a weight allows it.

A *table* has one row for each of the B examples, and its columns are called *units*. In general, each element
of a parameter needs a unit. But take a linear map that is used once, on one vector ``a`` for each example. A
squared gradient or a second derivative along the weight ``W[o, i]`` is then the one along the output ``o``,
times ``a[i]**2``. So one unit for each output is enough, and the inputs are multiplied in when the examples
are summed.

The model's output is ``(B, T, *event)``: each example has T *positions*, such as tokens, and ``event`` is the
shape of the output at one of them.
"""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from infometric.core.errors import NonFiniteError
from infometric.core.graph import empty_like, op_name
from infometric.core.layout import Layout
from infometric.core.memory import require_memory
from infometric.core.numerics import float64_device, to_float64, upcast
from infometric.core.wording import Phrase
from infometric.engine.engine import Evaluation
from infometric.engine.gradients import Gradient, LinearGradient
from infometric.engine.plan import Plan
from infometric.engine.sites import Site
from infometric.geometry.families.base import Family
from infometric.geometry.families.lookup import as_exponential

_MAX_TABLES = 8  # the most tables that any caller holds at once
_FLOAT64_BYTES = 8


@dataclass(frozen=True)
class PerOutputUse:
    """A parameter's only use, in which each of its elements acts linearly on one output of the operation.

    Attributes:
        site: The operation, with the rule that gives the parameter's per-example gradients.
        slopes: The derivative of that output by each element: the gradients for a ``grad_output`` of ones.
    """

    site: Site
    slopes: Gradient


class UnitDiagonals:
    """Makes and sums float64 tables ``(B, units)``, in which each row represents one example's diagonal.

    A linear map as above has one unit for each output. Every other used parameter has one for each element.

    Attributes:
        evaluation: The batch.
        per_output: The parameters that have a `PerOutputUse`.
        layout: Where each parameter's units lie in a row.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        plan = evaluation.check_and_plan()
        full_layout = evaluation.engine.layout
        self.per_output = _per_output_uses(plan, full_layout)
        self._linear_maps = {
            name: use.slopes
            for name, use in self.per_output.items()
            if isinstance(use.slopes, LinearGradient)
        }

        shapes = {name: shape for name, shape in full_layout.shapes.items() if name in plan.used}
        shapes |= {name: torch.Size([linear.out_features]) for name, linear in self._linear_maps.items()}
        self.layout = Layout(shapes, torch.float64, float64_device(full_layout.device))
        require_memory(
            _FLOAT64_BYTES * _MAX_TABLES * (evaluation.examples * self.layout.size + full_layout.size),
            self.layout.device,
            f"a diagonal for each of {evaluation.examples} examples, over {self.layout.size:,} entries,",
            Phrase("Use smaller batches, or select fewer with {params}."),
        )

    def zeros(self) -> Tensor:
        """A new table of zeros."""
        shape = (self.evaluation.examples, self.layout.size)
        return torch.zeros(shape, dtype=self.layout.dtype, device=self.layout.device)

    def squares(self, vector: Tensor) -> Tensor:
        """The table of the squared gradients ``(J^T vector)**2``, for a vector of the output's shape."""
        table = self.zeros()

        def write(examples: slice, gradients: dict[str, Gradient]) -> None:
            for name, gradient in gradients.items():
                table[examples, self.layout.spans[name]] = self.layout.cast(self.read(name, gradient))

        self.evaluation.pull_back([vector], write)
        return table.square_()

    def read(self, name: str, gradient: Gradient) -> Tensor:
        """The values ``(B, units)`` of one parameter's units, from its gradients for one backward pass."""
        if name in self._linear_maps:
            assert isinstance(gradient, LinearGradient)
            return gradient.grad_output[0, :, 0, 0]
        return gradient.dense()[0]

    def sum_over_examples(self, table: Tensor, power: int = 1) -> Tensor:
        """Sum a table over the examples, and expand it to a flat vector over all the parameters.

        Use ``power=1`` for a table of diagonals, and ``power=2`` for one of products of two diagonals.
        """
        full_layout = self.evaluation.engine.layout
        flat = table.new_zeros(full_layout.size)
        for name, span in self.layout.spans.items():
            values = table[:, span]
            if not values.sum().isfinite():
                raise NonFiniteError(
                    f"A derivative of {name} is NaN or infinite, although the outputs are not.\n"
                    "Look for a root, logarithm or division at zero, or float16 overflow."
                )

            linear = self._linear_maps.get(name)
            if linear is None:
                flat[full_layout.spans[name]] = values.sum(0)
                continue

            input_powers = self.layout.cast(linear.input[0, :, 0, 0]).square()
            if power == 2:
                input_powers.square_()
            rows, columns = (input_powers, values) if linear.transposed else (values, input_powers)
            torch.mm(rows.T, columns, out=flat[full_layout.spans[name]].view(rows.shape[1], -1))
        return flat

    def pull_back_link(self, rows: Tensor, vectors: Tensor) -> Tensor:
        """Backpropagate ``vectors (N, C)`` from the `natural_parameters` at ``rows`` to the whole output."""
        output = upcast(self.evaluation.output.values.detach()).requires_grad_()
        natural = natural_parameters(self.evaluation.engine.runner.family, outputs_at(output, rows))
        return torch.autograd.grad(natural, output, vectors.to(natural.device))[0]


def outputs_at(values: Tensor, rows: Tensor) -> Tensor:
    """The outputs ``(N, *event)`` of ``values (B, T, *event)`` at N ``rows``, each ``example * T + t``."""
    return values.flatten(0, 1).index_select(0, rows.to(values.device))


def natural_parameters(family: Family, outputs: Tensor) -> Tensor:
    """The natural parameters ``(N, C)``, such as logits, of the distributions that the N ``outputs`` define.

    They are in float64, and on the outputs' graph.
    """
    return as_exponential(family).natural(to_float64(outputs)).reshape(len(outputs), -1)


def _per_output_uses(plan: Plan, layout: Layout) -> dict[str, PerOutputUse]:
    use_counts = Counter(name for site in plan.sites for name in site.sources)
    uses = {}
    for site in plan.sites:
        for name in site.sources - plan.general:
            if use_counts[name] != 1:
                continue
            use = _per_output_use(site, layout.shapes[name].numel())
            if use is not None:
                uses[name] = use
    return uses


def _per_output_use(site: Site, parameter_size: int) -> PerOutputUse | None:
    is_divisor = op_name(site.use.node) == "Div" and site.use.slot == 1  # which does not act linearly
    if is_divisor or not site.direct or site.rule.path in ("convolution", "embedding"):
        return None

    ones = site.use.split(upcast(empty_like((site.use.node, 0))).fill_(1))[None]
    slopes = site.rule.apply(site.use, ones)
    if not isinstance(slopes, LinearGradient):
        outputs_per_example = ones[0, 0].numel()
        return PerOutputUse(site, slopes) if outputs_per_example == parameter_size else None
    if not slopes.is_outer_product:
        return None
    return PerOutputUse(site, replace(slopes, transposed=slopes.transposed != site.transposed))
