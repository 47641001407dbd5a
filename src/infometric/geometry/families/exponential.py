"""The base class of exponential families, which derives the Fisher information and cumulants by autodiff."""

from abc import abstractmethod

import torch
from torch import Tensor

from infometric.core.errors import DataError, ShapeError
from infometric.core.graph import float64_variable
from infometric.core.memory import require_memory
from infometric.core.numerics import absmax, cast_like, to_float64
from infometric.geometry.factors import ExplicitFactor, Factor
from infometric.geometry.families.autodiff_cumulants import AutodiffCumulants
from infometric.geometry.families.base import Family
from infometric.geometry.families.cumulants import Cumulants


class ExponentialFamily(Family):
    """An output distribution with the density ``p(y) = exp(t(y) . h - A(h)) base(y)``.

    Here ``y`` is the outcome, ``t`` its sufficient statistic, ``h`` the natural parameter and ``A`` the
    log-partition function. The gradient of ``A`` is the mean of ``t``. Its Hessian is the covariance of
    ``t``, which is also the Fisher information with respect to ``h`` (Soen and Sun, 2021, Lemma 2).

    To define a family, implement `log_partition`, `statistic` and `sample`. Override `natural` too if the
    model's output is not ``h`` itself. Autodiff derives everything else; override `factor` if you have a
    closed form, which is faster. To test that your methods describe one and the same distribution, use
    ``im.residual(family, output).ok``.

    Each method treats leading axes as independent *positions*, such as examples or tokens, with one
    distribution at each. In the shapes below, ``N`` counts positions and ``event`` is the shape of the
    output at one.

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
        """Map the model's output to the natural parameter ``h``. The default is the identity."""
        return output

    @abstractmethod
    def log_partition(self, natural: Tensor) -> Tensor:
        """The log-partition function ``A(h)``: one number per position, differentiable by autograd."""

    @abstractmethod
    def statistic(self, outcome: Tensor) -> Tensor:
        """The sufficient statistic ``t(y)``, in the shape of ``h``. NaN marks an impossible outcome."""

    @abstractmethod
    def sample(self, natural: Tensor) -> Tensor:
        """Draw one outcome per position. Use torch's global random state, which the caller seeds."""

    def factor(self, output: Tensor) -> Factor:
        """A factor of the Fisher information with respect to outputs ``(N, *event)``.

        That information is ``J^T Cov(t) J``, where ``J`` is the Jacobian of `natural`. A factor is a list of
        vectors, its *columns*, whose outer products sum to that matrix. The default builds the matrix by
        autodiff at each position, and takes its eigendecomposition.
        """
        size = output[0].numel()
        require_memory(
            32 * len(output) * size**2,  # bytes for four float64 matrices per position
            output.device,
            f"the information of {self!r} over {size:,} outputs",
            "Use smaller batches, or give the family a closed-form factor().",
        )

        # As a function of h, mean - mean.detach() has the value zero and the derivative Cov(t). So J^T times
        # it has the derivative J^T Cov(t) J in the output, however curved the map from the output to h is.
        with float64_variable(output) as point:
            natural = self.natural(point)
            mean = self._mean_statistic(natural, len(output))
            (gradient,) = torch.autograd.grad(natural, point, mean - mean.detach(), create_graph=True)
            # Positions are independent, so one backward pass gives the same row of all their Hessians.
            entries = gradient.reshape(len(output), size).sum(0)
            hessian_rows = [torch.autograd.grad(entry, point, retain_graph=True)[0] for entry in entries]
        hessians = torch.stack(hessian_rows, 1).reshape(len(output), size, size)

        if not hessians.isfinite().all():
            raise self._invalid_output("values at which the log-partition function has no finite Hessian")
        tolerance = 1e-8 * (1 + absmax(hessians))
        if (hessians.diagonal(dim1=1, dim2=2).amin(-1) < -tolerance).any():
            raise self._invalid_output("values at which the log-partition function is not convex")
        return ExplicitFactor.of_matrices(hessians, output)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """``KL(before || after)`` between outputs ``(N, *event)``, as float64 ``(N,)``.

        For natural parameters ``h`` and ``h'`` it is ``A(h') - A(h) - grad A(h) . (h' - h)``.
        """
        with float64_variable(before) as point:
            start = self.natural(point)
            end = self.natural(to_float64(after))
            mean = self._mean_statistic(start, len(before))
            linear_term = (mean * (end - start)).reshape(len(before), -1).sum(1)
            change = self.log_partition(end) - self.log_partition(start)
            return (change.flatten() - linear_term).detach()

    def draw(self, output: Tensor) -> Tensor:
        """Sample an outcome for each of the outputs ``(N, *event)``, from torch's global random state."""
        return self.sample(self.natural(to_float64(output)))

    def score(self, output: Tensor, outcome: Tensor) -> Tensor:
        """The gradient of ``log p(outcome)`` with respect to outputs ``(N, *event)``."""
        with float64_variable(output) as point:
            (score,) = torch.autograd.grad(self.natural(point), point, self.residual(output, outcome))
        return score.to(output)

    def residual(self, output: Tensor, outcome: Tensor) -> Tensor:
        """``t(outcome) - E[t]`` at outputs ``(N, *event)``, in float64: the score with respect to ``h``."""
        with float64_variable(output) as point:
            natural = self.natural(point)
            outcome = cast_like(outcome, point) if outcome.is_floating_point() else outcome.to(point.device)
            statistic = self.statistic(outcome)
            if statistic.numel() != natural.numel():
                raise ShapeError(
                    f"{self!r} got statistics of shape {tuple(statistic.shape)} for natural parameters of "
                    f"shape {tuple(natural.shape)}.\nGive one label per position of the output."
                )
            if not statistic.isfinite().all():
                raise DataError(f"A label is NaN or no outcome of {self!r}.\nRemove or correct it.")
            return statistic.reshape(natural.shape) - self._mean_statistic(natural, len(output)).detach()

    def cumulants(self, output: Tensor) -> Cumulants:
        """The cumulants of the sufficient statistic ``t``, up to the fourth, at outputs ``(..., *event)``.

        They are the derivatives of ``A`` with respect to the natural parameter, not the model's output.
        """
        if not isinstance(output, Tensor) or output.ndim < self.event_ndim or not output.numel():
            raise ShapeError(
                f"{self!r} needs a tensor of outputs whose last {self.event_ndim} axes describe one "
                f"distribution, not {output!r}.\nGive the model's output."
            )
        event = output.shape[output.ndim - self.event_ndim :]
        rows = to_float64(output.detach()).reshape(-1, *event)
        self.check(rows)
        return self._cumulants(rows.view(output.shape))

    def _cumulants(self, output: Tensor) -> Cumulants:
        """`cumulants` at validated float64 outputs. Families with closed forms override this."""
        batch_ndim = output.ndim - self.event_ndim
        natural = self.natural(output.reshape(-1, *output.shape[batch_ndim:]))

        def mean_of_flat(flat_natural: Tensor) -> Tensor:
            mean = self._mean_statistic(flat_natural.view(-1, *natural.shape[1:]), len(flat_natural))
            return mean.reshape(flat_natural.shape)

        return AutodiffCumulants(mean_of_flat, natural.reshape(*output.shape[:batch_ndim], -1))

    def _mean_statistic(self, natural: Tensor, position_count: int) -> Tensor:
        """``E[t] = grad A(h)``, which can be differentiated again."""
        log_partition = self.log_partition(natural)
        if log_partition.numel() != position_count:
            raise ShapeError(
                f"{self!r}.log_partition returned the shape {tuple(log_partition.shape)} for "
                f"{position_count} positions.\nReturn one number per position, and check event_ndim = "
                f"{self.event_ndim}."
            )
        return torch.autograd.grad(log_partition.sum(), natural, create_graph=True)[0]
