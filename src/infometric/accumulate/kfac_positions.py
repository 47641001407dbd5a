"""Which positions' inputs enter KFAC's input factor.

That factor is a mean over positions: tokens, pixels or repeated calls of a layer. Padding must not count,
and no position may count twice when a batch's backward passes arrive in several `GradientChunk` objects.
"""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from infometric.accumulate.linear_maps import convolution_uses
from infometric.engine.gradients import Gradient, LinearGradient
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

        self._already_counted: dict[Hashable, Tensor] = {}

    def is_image(self, gradient: Gradient) -> bool:
        """Whether a weight's positions are the pixels of an unpadded image, which all count."""
        return not self._may_be_padded and any(len(use.kernel_size) > 1 for use in convolution_uses(gradient))

    def mask(self, gradient: LinearGradient, examples: slice, is_image: bool) -> Tensor:
        """Which positions count, ``(B, T)``, given the ``gradient`` of a range of the batch's examples."""
        positions = gradient.grad_output.shape[3]
        if is_image or positions == 1:
            return self._has_scored_position[examples].expand(-1, positions)

        # grad_output is (backward passes, B, groups, T, out).
        has_gradient = gradient.grad_output.any(4).any(2).any(0)
        if self._is_first_token.shape[1] != positions:  # these positions are not the tokens
            return has_gradient

        is_first_token = self._is_first_token[examples].to(has_gradient.device)
        is_scored = self._is_scored[examples].to(has_gradient.device)
        next_has_gradient = has_gradient.roll(-1, 1)
        return has_gradient | (is_first_token & (is_scored | next_has_gradient))

    def not_yet_counted(self, layer: Hashable, mask: Tensor, rows: slice, total_rows: int) -> Tensor:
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
