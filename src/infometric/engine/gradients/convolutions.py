"""Per-example gradients of a convolution's kernel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from infometric.engine.gradients.products import FactoredGradient, LinearGradient


@dataclass(frozen=True)
class ConvGradient(FactoredGradient):
    """A `LinearGradient` with patches of an image, which are cut out only when they are needed.

    ``backward`` is ``(K, B, N, outputs, *space)`` and ``forward`` is ``(1, B, N, inputs, *space)``,
    for N images per example.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def outputs(self) -> int:
        return self.backward.shape[3]

    @property
    def alignment(self) -> int:
        return self.outputs * self.forward.shape[3] // self.groups * math.prod(self.kernel)

    @property
    def patch_size(self) -> int:
        images = self.backward if self.transposed else self.forward
        return images[:, 0].numel() * math.prod(self.kernel) // math.prod(self.stride)

    def dense(self, span: slice = slice(None)) -> Tensor:
        if self._is_direct:
            return self._by_groups()
        return self.product().dense()

    def product(self) -> LinearGradient:
        """The same gradients, with the patches written out."""
        if self.transposed:
            patches = self._patches(self.backward, self.forward.shape[4:])
            return LinearGradient(patches, self._grouped(self.forward), transposed=True)
        patches = self._patches(self.forward, self.backward.shape[4:])
        return LinearGradient(self._grouped(self.backward), patches, transposed=False)

    @property
    def _is_direct(self) -> bool:
        """Whether the CPU's own kernel beats patches, as it does for one direction and many channels."""
        images, channels = self.forward.shape[2:4]
        plain = self.forward.is_cpu and self.forward.dtype == torch.float32 and not self.transposed
        return plain and len(self.backward) == images == 1 and channels >= 16 * self.groups

    def _by_groups(self) -> Tensor:
        """One direction's gradients, as that of one convolution in which each example has its own groups."""
        examples, _, channels = self.forward.shape[1:4]
        kernels = self.backward.new_empty(1).expand(
            examples * self.outputs, channels // self.groups, *self.kernel
        )
        inputs, backward = (side.flatten(1, 3) for side in (self.forward, self.backward))
        geometry = self.stride, self.padding, self.dilation, False, [0], examples * self.groups
        found: Tensor = torch.ops.aten.convolution_backward(
            backward, inputs, kernels, None, *geometry, (False, True, False)
        )[1]
        return found.reshape(1, examples, -1)

    def _patches(self, images: Tensor, places: torch.Size) -> Tensor:
        if any(self.padding):
            images = pad(images, [side for width in reversed(self.padding) for side in (width, width)])
        steps = images.stride()[4:]
        taps = tuple(step * gap for step, gap in zip(steps, self.dilation, strict=True))
        hops = tuple(step * hop for step, hop in zip(steps, self.stride, strict=True))
        size, stride = images.shape[:4] + self.kernel + places, images.stride()[:4] + taps + hops
        return self._grouped(images.as_strided(size, stride).flatten(3, 3 + len(self.kernel)))

    def _grouped(self, images: Tensor) -> Tensor:
        """``(K, B, N, channels, *space)`` as ``(K, B, G, T, channels / G)``."""
        return torch.unflatten(images.movedim(2, 3).flatten(3), 2, (self.groups, -1)).mT
