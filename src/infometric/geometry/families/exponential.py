"""Exponential families. From three methods, autodiff gives the rest."""

from abc import abstractmethod

import torch
from torch import Tensor

from infometric.core.errors import DataError, ShapeError
from infometric.core.graph import float64_variable
from infometric.core.memory import require_memory
from infometric.core.numerics import absmax, cast_like, to_float64
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.families.base import Family
from infometric.geometry.families.cumulants import Cumulants, Differentiated


class ExponentialFamily(Family):
    """An output distribution ``p(y) = exp(t(y) . h - A(h)) base(y)`` with natural parameter ``h``.

    A subclass gives `log_partition`, `statistic` and `sample`, and `natural` if the model's output
    is not ``h`` itself. Each treats leading axes as independent positions.

    Attributes:
        event_ndim: How many trailing axes of the output describe one distribution: 0 for a scalar
            parameter, 1 for a vector.

    Example:
        Waiting times, from a model that outputs their log rate:

        >>> import torch, infometric as im
        >>> class Exponential(im.families.ExponentialFamily):
        ...     def natural(self, output):
        ...         return -output.exp()
        ...     def log_partition(self, natural):
        ...         return -(-natural).log()
        ...     def statistic(self, outcome):
        ...         return outcome
        ...     def sample(self, natural):
        ...         return torch.distributions.Exponential(-natural).sample()
        >>> im.fisher(torch.nn.Linear(3, 1), torch.ones(5, 3), Exponential()).diagonal()["bias"]
        tensor([1.])
    """

    def natural(self, output: Tensor) -> Tensor:
        """The natural parameter ``h`` for the model's output."""
        return output

    @abstractmethod
    def log_partition(self, natural: Tensor) -> Tensor:
        """``A(h)``, one number per position."""

    @abstractmethod
    def statistic(self, outcome: Tensor) -> Tensor:
        """``t(y)``, in the shape of ``h``."""

    @abstractmethod
    def sample(self, natural: Tensor) -> Tensor:
        """One outcome per position. Use torch's global random state: the caller seeds and restores it."""

    def factor(self, output: Tensor) -> Factor:
        """A factor of the Fisher information with respect to outputs ``(N, *event)``."""
        size = output[0].numel()
        require_memory(
            32 * len(output) * size**2,
            output.device,
            f"the information of {self!r} over {size:,} outputs",
            "Use smaller batches, or give the family a closed-form factor().",
        )
        # With eta held fixed, the Hessian of A(h) - eta . h is J^T Cov(t) J, whatever the link's curvature.
        with float64_variable(output) as point:
            natural = self.natural(point)
            mean = self._mean(natural, output)
            (slope,) = torch.autograd.grad(natural, point, mean - mean.detach(), create_graph=True)
            entries = slope.reshape(len(output), size).sum(0)
            rows = [torch.autograd.grad(entry, point, retain_graph=True)[0] for entry in entries]
        matrices = torch.stack(rows, 1).reshape(len(output), size, size)
        if not matrices.isfinite().all():
            raise self._invalid("values at which the log-partition function has no finite Hessian")
        if (matrices.diagonal(dim1=1, dim2=2).amin(-1) < -1e-8 * (1 + absmax(matrices))).any():
            raise self._invalid("values at which the log-partition function is not convex")
        return ExplicitFactor.of_matrices(matrices, output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        with float64_variable(before) as point:
            start, end = self.natural(point), self.natural(to_float64(after))
            tangent = (self._mean(start, before) * (end - start)).reshape(len(before), -1).sum(1)
            return ((self.log_partition(end) - self.log_partition(start)).flatten() - tangent).detach()

    def draw(self, output: Tensor) -> Tensor:
        """One outcome for each of the outputs ``(N, *event)``, from torch's global random state."""
        return self.sample(self.natural(to_float64(output)))

    def score(self, output: Tensor, outcome: Tensor) -> Tensor:
        """The gradient of ``log p(outcome)`` with respect to outputs ``(N, *event)``."""
        with float64_variable(output) as point:
            (score,) = torch.autograd.grad(self.natural(point), point, self.residual(output, outcome))
        return score.to(output)

    def residual(self, output: Tensor, outcome: Tensor) -> Tensor:
        """``t(outcome) - E[t]`` at outputs ``(N, *event)``: the score with respect to ``h``."""
        with float64_variable(output) as point:
            natural = self.natural(point)
            statistic = self.statistic(
                cast_like(outcome, point) if outcome.is_floating_point() else outcome.to(point.device)
            )
            if statistic.numel() != natural.numel():
                raise ShapeError(
                    f"{self!r} got statistics of shape {tuple(statistic.shape)} for natural parameters of "
                    f"shape {tuple(natural.shape)}.\nGive one label per position of the output."
                )
            if not statistic.isfinite().all():
                raise DataError(f"A label is NaN or no outcome of {self!r}.\nRemove or correct it.")
            return statistic.reshape(natural.shape) - self._mean(natural, output).detach()

    def cumulants(self, output: Tensor) -> Cumulants:
        """The cumulants of ``t`` at outputs ``(..., *event)``, with respect to the natural parameter."""
        if not isinstance(output, Tensor) or output.ndim < self.event_ndim or not output.numel():
            raise ShapeError(
                f"{self!r} needs a tensor of outputs whose last {self.event_ndim} axes describe one "
                f"distribution, not {output!r}.\nGive the model's output."
            )
        places = output.shape[: output.ndim - self.event_ndim]
        table = to_float64(output.detach()).reshape(-1, *output.shape[len(places) :])
        self.check(table)
        return self._cumulants(table.view(output.shape))

    def _cumulants(self, output: Tensor) -> Cumulants:
        """`cumulants`, at checked outputs in float64."""
        places = output.shape[: output.ndim - self.event_ndim]
        natural = self.natural(output.reshape(-1, *output.shape[len(places) :]))

        def gradient(flat: Tensor) -> Tensor:
            return self._mean(flat.view(-1, *natural.shape[1:]), flat).reshape(flat.shape)

        return Differentiated(gradient, natural.reshape(*places, -1))

    def _mean(self, natural: Tensor, output: Tensor) -> Tensor:
        """``E[t] = grad A(h)``, itself differentiable."""
        partition = self.log_partition(natural)
        if partition.numel() != len(output):
            raise ShapeError(
                f"{self!r}.log_partition returned the shape {tuple(partition.shape)} for {len(output)} "
                f"positions.\nReturn one number per position, and check event_ndim = {self.event_ndim}."
            )
        return torch.autograd.grad(partition.sum(), natural, create_graph=True)[0]
