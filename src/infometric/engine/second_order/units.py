"""Per-example diagonals, kept per output unit wherever a weight allows it.

For a linear map that is used once, on one vector ``a`` per example, both a squared gradient and a
second derivative along the weight ``W[o, i]`` are those along the output ``o``, times ``a[i]**2``.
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
from infometric.engine.plan import Site
from infometric.geometry.families.base import Family
from infometric.geometry.families.lookup import as_exponential

_COPIES = 8  # of a table of units, at the most that any caller keeps


@dataclass(frozen=True)
class Direct:
    """A parameter whose entries each act linearly on one output of one operation.

    Attributes:
        site: The operation.
        slopes: The parameter's gradients if all those at the operation's output are one.
    """

    site: Site
    slopes: Gradient


class UnitDiagonals:
    """A table ``(examples, units)`` in float64 that stands for one diagonal per example.

    A linear map as above has a unit per output, and every other parameter in use a unit per entry.

    Attributes:
        evaluation: The batch.
        direct: The parameters that are `Direct`.
        layout: Where each parameter's units lie in a row.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        plan, whole = evaluation.check_and_plan(), evaluation.engine.layout
        uses = Counter(name for site in plan.sites for name in site.sources)
        self.direct = {
            name: found
            for site in plan.sites
            for name in site.sources - plan.general
            if uses[name] == 1 and (found := _direct(site, whole.shapes[name].numel()))
        }
        self._products = {
            name: d.slopes for name, d in self.direct.items() if isinstance(d.slopes, LinearGradient)
        }
        shapes = {name: shape for name, shape in whole.shapes.items() if name in plan.used}
        shapes |= {name: torch.Size([product.outputs]) for name, product in self._products.items()}
        self.layout = Layout(shapes, torch.float64, float64_device(whole.device))
        require_memory(
            8 * _COPIES * (evaluation.examples * self.layout.size + whole.size),
            self.layout.device,
            f"a diagonal for each of {evaluation.examples} examples, over {self.layout.size:,} entries,",
            Phrase("Use smaller batches, or select fewer with {params}."),
        )

    def zeros(self) -> Tensor:
        """A new table."""
        shape = (self.evaluation.examples, self.layout.size)
        return torch.zeros(shape, dtype=self.layout.dtype, device=self.layout.device)

    def squares(self, vector: Tensor) -> Tensor:
        """The squared gradients for a vector of the output's shape."""
        table = self.zeros()

        def write(examples: slice, gradients: dict[str, Gradient]) -> None:
            for name, gradient in gradients.items():
                table[examples, self.layout.spans[name]] = self.layout.cast(self.read(name, gradient))

        self.evaluation.pull([vector], write)
        return table.square_()

    def read(self, name: str, gradient: Gradient) -> Tensor:
        """A parameter's units, from its gradients for one direction."""
        if name in self._products:
            assert isinstance(gradient, LinearGradient)
            return gradient.backward[0, :, 0, 0]
        return gradient.dense()[0]

    def total(self, table: Tensor, power: int = 1) -> Tensor:
        """The flat sum over the examples, of diagonals or (``power=2``) of products of two."""
        whole = self.evaluation.engine.layout
        flat = table.new_zeros(whole.size)
        for name, span in self.layout.spans.items():
            part = table[:, span]
            if not part.sum().isfinite():
                raise NonFiniteError(
                    f"A derivative of {name} is NaN or infinite, although the outputs are not.\n"
                    "Look for a root, logarithm or division at zero, or float16 overflow."
                )
            if (product := self._products.get(name)) is None:
                flat[whole.spans[name]] = part.sum(0)
                continue
            inputs = self.layout.cast(product.forward[0, :, 0, 0]).square()
            inputs = inputs.square_() if power == 2 else inputs
            rows, columns = (inputs, part) if product.transposed else (part, inputs)
            torch.mm(rows.T, columns, out=flat[whole.spans[name]].view(rows.shape[1], -1))
        return flat

    def through_link(self, rows: Tensor, vectors: Tensor) -> Tensor:
        """A vector of the output's shape, from natural-parameter vectors ``(N, C)`` at some positions."""
        point = upcast(self.evaluation.output.values.detach()).requires_grad_()
        natural = natural_parameters(self.evaluation.engine.runner.family, outputs_at(point, rows))
        return torch.autograd.grad(natural, point, vectors.to(natural.device))[0]


def outputs_at(values: Tensor, rows: Tensor) -> Tensor:
    """Some positions of a batch's output, counted through all its examples."""
    return values.flatten(0, 1).index_select(0, rows.to(values.device))


def natural_parameters(family: Family, outputs: Tensor) -> Tensor:
    """The natural parameters ``(N, C)`` of outputs ``(N, *event)``, in float64 and on the same graph."""
    return as_exponential(family).natural(to_float64(outputs)).reshape(len(outputs), -1)


def _direct(site: Site, size: int) -> Direct | None:
    divides = op_name(site.use.node) == "Div" and site.use.slot == 1
    if divides or not site.direct or site.rule.path in ("convolution", "embedding"):
        return None
    ones = site.use.split(upcast(empty_like((site.use.node, 0))).fill_(1))[None]
    slopes = site.rule.apply(site.use, ones)
    if not isinstance(slopes, LinearGradient):
        return Direct(site, slopes) if ones[0, 0].numel() == size else None
    if slopes.backward.shape[2:4] != (1, 1):
        return None
    return Direct(site, replace(slopes, transposed=slopes.transposed != site.transposed))
