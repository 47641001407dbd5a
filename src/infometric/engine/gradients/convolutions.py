"""Per-example gradients of a convolution's kernel.

A convolution is a linear map applied to each patch of its input (im2col). The patches overlap and take many
times the input's memory, so they are cut out only when they are needed, for a few examples at a time.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.engine.gradients.products import FactoredGradient, LinearGradient

# Torch's kernel beats patches from this many input channels in a group, and this many pixels for each of its
# output channels. With fewer pixels, it spends its time on rearranging the gradients that it has made.
_NATIVE_MIN_CHANNELS = 16
_NATIVE_MIN_PIXELS = 4


@dataclass(frozen=True)
class ConvGradient(FactoredGradient):
    """The gradients of the kernel of a convolution in any number of spatial dimensions.

    With K directions (backward passes) and B examples of N images each, the gradient at the output is
    ``(K, B, N, out_channels, *spatial)``, and the input is ``(1, B, N, in_channels, *spatial)``.
    ``transposed`` marks a transposed convolution, and the other fields are the convolution's arguments.
    """

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def out_features(self) -> int:
        return self.grad_output.shape[3]

    @property
    def alignment(self) -> int:
        """The size of the whole kernel, which is never split."""
        in_channels = self.input.shape[3]
        return self.out_features * in_channels // self.groups * math.prod(self.kernel_size)

    @property
    def patch_size(self) -> int:
        images = self.grad_output if self.transposed else self.input
        return images[:, 0].numel() * math.prod(self.kernel_size) // math.prod(self.stride)

    def dense(self, span: slice = slice(None)) -> Tensor:
        if self._native_is_faster():
            return self._dense_native()
        return self.to_linear().dense()

    def to_linear(self) -> LinearGradient:
        """The same gradients as those of a linear map, with the patches materialised."""
        if self.transposed:  # the roles of input and output are swapped
            patches = self._patches(self.grad_output, self.input.shape[4:])
            return LinearGradient(patches, self._by_group(self.input), transposed=True)
        patches = self._patches(self.input, self.grad_output.shape[4:])
        return LinearGradient(self._by_group(self.grad_output), patches, transposed=False)

    def _native_is_faster(self) -> bool:
        """Whether torch's CPU kernel beats patches, as it does for one direction and one large image each."""
        if self.transposed or not self.input.is_cpu or self.input.dtype != torch.float32:
            return False
        directions, _, images, out_channels = self.grad_output.shape[:4]
        pixels = self.grad_output.shape[4:].numel()
        is_wide = self.input.shape[3] >= _NATIVE_MIN_CHANNELS * self.groups
        is_large = pixels * self.groups >= _NATIVE_MIN_PIXELS * out_channels
        return directions == 1 and images == 1 and is_wide and is_large

    def _dense_native(self) -> Tensor:
        """One direction's gradients, from one convolution in which each example has its own groups."""
        batch_size, _, in_channels = self.input.shape[1:4]
        weight_shape = (batch_size * self.out_features, in_channels // self.groups, *self.kernel_size)
        grad_weight: Tensor = torch.ops.aten.convolution_backward(
            self.grad_output.flatten(1, 3),
            self.input.flatten(1, 3),
            self.grad_output.new_empty(1).expand(weight_shape),  # only the weight's shape is read
            bias_sizes=None,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            transposed=False,
            output_padding=[0],
            groups=batch_size * self.groups,
            output_mask=(False, True, False),  # compute only the weight's gradient
        )[1]
        return grad_weight.reshape(1, batch_size, -1)

    def _patches(self, images: Tensor, positions: torch.Size) -> Tensor:
        """The patch of ``images`` under the kernel at each spatial position, laid out by `_by_group`."""
        if any(self.padding):
            images = pad(images, [side for width in reversed(self.padding) for side in (width, width)])

        pixel_strides = images.stride()[4:]
        kernel_strides = tuple(pixel * gap for pixel, gap in zip(pixel_strides, self.dilation, strict=True))
        position_strides = tuple(pixel * step for pixel, step in zip(pixel_strides, self.stride, strict=True))
        windows = images.as_strided(
            images.shape[:4] + self.kernel_size + positions,
            images.stride()[:4] + kernel_strides + position_strides,
        )
        return self._by_group(windows.flatten(3, 3 + len(self.kernel_size)))

    def _by_group(self, images: Tensor) -> Tensor:
        """Rearrange ``(K, B, N, channels, *spatial)`` as ``(K, B, groups, N * pixels, group_channels)``."""
        return torch.unflatten(images.movedim(2, 3).flatten(3), 2, (self.groups, -1)).mT
