"""Which positions' inputs enter KFAC's input factor.

That factor is a mean over positions: tokens, pixels or repeated calls of a layer. Padding must not count,
and no position may count twice when a batch's backward passes arrive in several `GradientChunk` objects.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from infometric.accumulate.chunks import Part
from infometric.engine.gradients import Gradient, LinearGradient, RoutedGradient
from infometric.engine.linear_maps import LinearMap, convolution_uses
from infometric.estimators.base import Step


class CountedPositions:
    """Decides for one batch which positions of each linear map count.

    A position is taken for padding if no gradient reaches it, which holds however the model masks it.
    There are two exceptions:

    - Pooling leaves many of an image's pixels without a gradient. By convention they all count.
    - Under causal attention, the query of a text's first token has a gradient of zero, which fused kernels
      turn into rounding noise. To get the same result with any kernel, that token counts if its output is
      scored (is in `Output.mask`) or if the next token counts.
    """

    def __init__(self, step: Step) -> None:
        values = step.output.values
        scored = step.output.mask
        attention_mask = step.batch.get("attention_mask") if isinstance(step.batch, Mapping) else None
        self._may_be_padded = attention_mask is not None or (scored is not None and scored.shape[1] > 1)

        if scored is None:
            scored = values.new_ones(values.shape[:2], dtype=torch.bool)
        is_token = scored
        if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
            is_token = attention_mask.bool()
        self._is_first_token = is_token & (is_token.cumsum(1) == 1)
        self._is_scored = scored if scored.shape == is_token.shape else torch.zeros_like(is_token)

        # (B, 1). If all true, it stays on the CPU, where it can be read without a host synchronisation.
        self._has_scored_position = (step.positions.counts > 0)[:, None].cpu()
        if not self._has_scored_position.all():
            self._has_scored_position = self._has_scored_position.to(values.device)

        self._already_counted: dict[LinearMap, Tensor] = {}

    def is_image(self, gradient: Gradient) -> bool:
        """Whether a weight's positions are the pixels of an unpadded image, which all count."""
        return not self._may_be_padded and any(len(use.kernel_size) > 1 for use in convolution_uses(gradient))

    def masks(
        self, gradients: Mapping[LinearMap, LinearGradient], part: Part, is_image: bool = False
    ) -> dict[LinearMap, Tensor]:
        """For each map, which positions ``(B * T,)`` of a part of the batch count, and have not yet."""
        masks = {}
        over_tokens = []
        for layer, gradient in gradients.items():
            positions = gradient.grad_output.shape[3]
            if is_image or positions == 1:
                masks[layer] = self._has_scored_position[part.examples].expand(-1, positions)
                continue
            masks[layer] = _has_gradient(gradient.grad_output)
            if positions == self._is_first_token.shape[1]:  # or else these positions are not the tokens
                over_tokens.append(layer)

        if over_tokens:  # stacked, so that the maps share their launches
            device = masks[over_tokens[0]].device
            has_gradient = torch.stack([masks[layer].to(device) for layer in over_tokens])
            masks.update(zip(over_tokens, self._with_first_tokens(has_gradient, part.examples), strict=True))

        if not part.has_all_directions:
            for layer, mask in masks.items():
                masks[layer] = self._not_yet_counted(layer, mask, part.examples, part.batch_size)
        return {layer: mask.flatten() for layer, mask in masks.items()}

    def routed_mask(self, layer: LinearMap, gradient: RoutedGradient, part: Part) -> Tensor:
        """Which of the rows ``(N,)`` that were routed to a map's experts count, and have not yet."""
        mask = gradient.grad_output.any(2).any(0)
        examples = gradient.examples
        if len(examples) < gradient.batch_size:
            owners = gradient.device_keys % gradient.batch_size
            mask &= (examples.start <= owners) & (owners < examples.stop)
        return mask if part.has_all_directions else self._not_yet_counted(layer, mask, slice(None), len(mask))

    def _not_yet_counted(self, layer: LinearMap, mask: Tensor, rows: slice, total_rows: int) -> Tensor:
        """The positions of ``mask`` that no earlier chunk of this batch has counted for ``layer``.

        ``mask`` covers a range ``rows`` out of ``total_rows`` along its first axis. These are examples,
        or in a mixture of experts the routed tokens.
        """
        if layer not in self._already_counted:
            self._already_counted[layer] = mask.new_zeros(total_rows, *mask.shape[1:])
        counted = self._already_counted[layer][rows]
        new = mask & ~counted
        counted |= mask
        return new

    def _with_first_tokens(self, has_gradient: Tensor, examples: slice) -> Tensor:
        """Masks ``(maps, B, T)`` with those of the texts' first tokens added that count."""
        is_first_token = self._is_first_token[examples].to(has_gradient.device)
        is_scored = self._is_scored[examples].to(has_gradient.device)
        next_has_gradient = has_gradient.roll(-1, 2)
        return has_gradient | (is_first_token & (is_scored | next_has_gradient))


def counted_rows(x: Tensor, mask: Tensor) -> Tensor:
    """Rows with the same Gram matrix as those of ``x (G, N, features)`` that ``mask (N,)`` selects."""
    if mask.is_cpu:
        return x if mask.all() else x[:, mask]
    # Indexing by the mask would synchronise with the host, so the other rows are set to zero.
    return x.where(mask.to(x.device)[:, None], 0)


def _has_gradient(grad_output: Tensor) -> Tensor:
    """Which positions ``(B, T)`` of ``(backward passes, B, groups, T, out)`` have any gradient."""
    nonzero = grad_output.any(4)
    passes, _, groups, _ = nonzero.shape
    return nonzero[0, :, 0] if passes == groups == 1 else nonzero.any((0, 2))
