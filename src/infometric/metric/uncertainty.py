"""A result's uncertainty beyond the standard error of each element: trace errors, and replicates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError
from infometric.core.layout import Layout
from infometric.core.numerics import cast_like
from infometric.core.random import keyed_generator
from infometric.core.wording import Phrase

_MAX_MEDIAN_SIZE = 2**22  # with more elements than this, the median is taken over a random sample


@dataclass(frozen=True)
class Uncertainty:
    """The standard errors of the traces, and the replicates: the means of G disjoint groups of examples.

    Attributes:
        trace_stderr: The standard error of each parameter's trace; empty if those are unknown.
        group_sizes: The number of examples in each group; empty without replicates.
        group_means: For each parameter, every group's mean of its diagonal, or of that diagonal's row and
            column sums if only those are stored, ``(G, *shape)``.
    """

    trace_stderr: Mapping[str, float] = field(default_factory=dict)
    group_sizes: Sequence[int] = ()
    group_means: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def nonempty_groups(self) -> int:
        """The number of groups that have examples."""
        return sum(size > 0 for size in self.group_sizes)

    def converted(self, factor: float, layout: Layout) -> Self:
        """The uncertainty of ``factor`` times the metric, for the layout's parameters, dtype and device."""
        trace_stderr = {
            name: error * factor for name, error in self.trace_stderr.items() if name in layout.shapes
        }
        group_means = {
            name: layout.cast(means) for name, means in self.group_means.items() if name in layout.shapes
        }
        if factor != 1:
            group_means = {name: means * factor for name, means in group_means.items()}
        return replace(self, trace_stderr=trace_stderr, group_means=group_means)

    def bootstrap_means(self, seed: int) -> dict[str, Tensor]:
        """Draw as many groups as have examples, with replacement, and return the mean over their examples."""
        if self.nonempty_groups < 2:
            raise ArgumentError(
                "This result has no groups of examples to resample.",
                remedy=Phrase("Compute it from two examples or more, with {replicates}."),
            )

        sizes = torch.tensor(self.group_sizes, dtype=torch.float64, device="cpu")
        generator = keyed_generator(sizes.device, seed)
        odds = sizes.sign()  # the same for every group that is not empty
        drawn_groups = odds.multinomial(self.nonempty_groups, replacement=True, generator=generator)

        drawn_examples = drawn_groups.bincount(minlength=len(sizes)) * sizes
        weights = drawn_examples / drawn_examples.sum()
        return {
            name: torch.tensordot(cast_like(weights, means), means, 1)
            for name, means in self.group_means.items()
        }


def pool_replicates(uncertainties: Sequence[Uncertainty]) -> Uncertainty:
    """Pool the replicates of results from disjoint data: group ``g`` of each joins group ``g`` of the others.

    Unless all have the same number of groups, the result has no replicates. It never has trace errors.
    """
    group_counts = {len(uncertainty.group_sizes) for uncertainty in uncertainties}
    if len(group_counts) > 1 or group_counts == {0}:
        return Uncertainty()

    sizes = torch.tensor([uncertainty.group_sizes for uncertainty in uncertainties], device="cpu")
    pooled_sizes = sizes.sum(0)
    weights = sizes.double() / pooled_sizes.clamp_min(1)  # (results, G)

    pooled_means = {name: torch.zeros_like(means) for name, means in uncertainties[0].group_means.items()}
    for uncertainty, group_weights in zip(uncertainties, weights, strict=True):
        for name, pooled in pooled_means.items():
            # The groups go on the last axis, so that their weights broadcast.
            means = uncertainty.group_means[name].movedim(0, -1)
            pooled.movedim(0, -1).addcmul_(means, cast_like(group_weights, pooled))
    return Uncertainty(group_sizes=tuple(pooled_sizes.tolist()), group_means=pooled_means)


def median_relative_error(values: Mapping[str, Tensor], stderr: Mapping[str, Tensor]) -> float | None:
    """The median of ``stderr / |value|`` over the nonzero elements of all parameters; None if all are 0."""
    total_size = sum(errors.numel() for errors in stderr.values())

    ratios = []
    for number, (name, tensor) in enumerate(values.items()):
        elements = tensor.reshape(-1)
        errors = stderr[name].reshape(-1)
        if total_size > _MAX_MEDIAN_SIZE and len(elements):
            sample_size = -(-len(elements) * _MAX_MEDIAN_SIZE // total_size)  # its share, rounded up
            generator = keyed_generator(elements.device, number)
            index = torch.randint(len(elements), (sample_size,), generator=generator, device=elements.device)
            elements = elements[index]
            errors = errors[index]
        ratios.append((errors / elements.abs())[elements != 0])

    all_ratios = torch.cat(ratios)
    return float(all_ratios.median()) if len(all_ratios) else None
