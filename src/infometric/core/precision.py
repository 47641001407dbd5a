"""Choose the precision of float32 products, in which torch may use TF32 or other reduced precisions.

With TF32's ten bits, a matrix-vector product is linear in its vector only to about 1e-3, and an iterative
solver stalls there. But TF32 holds every value of float16 and bfloat16, so it suits what came from those.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_REDUCED_PRECISIONS = ("tf32", "bf16")


@contextmanager
def full_float32(*, convolutions: bool) -> Iterator[None]:
    """Use full float32 precision in matrix products and, if asked, in cuDNN. All is restored on exit."""
    include_cudnn = convolutions and torch.cuda.is_initialized()

    # A backend inherits its precision from those that come before it here, unless it has its own.
    root: Any = torch.backends
    backends = [root, root.cudnn, root.cuda.matmul, root.mkldnn.matmul, root.mkldnn.conv]
    if include_cudnn:
        backends += [root.cudnn.conv, root.cudnn.rnn]

    with ExitStack() as undo:
        original_precisions = [backend.fp32_precision for backend in backends]
        undo.callback(_restore_precisions, backends, original_precisions)
        _disable_legacy_flags(undo, include_cudnn)
        for backend in backends:
            if backend.fp32_precision in _REDUCED_PRECISIONS:
                backend.fp32_precision = "ieee"
        yield


@contextmanager
def tensor_core_products(enabled: bool) -> Iterator[None]:
    """If ``enabled``, let CUDA multiply float32 matrices in TF32, and keep all partial sums in float32."""
    if not enabled:
        yield
        return

    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        undo.callback(_restore_precisions, [matmul], [matmul.fp32_precision])
        undo.callback(setattr, matmul, "fp32_precision", "none")  # first, in case the original was inherited
        matmul.fp32_precision = "tf32"
        if matmul.allow_bf16_reduced_precision_reduction:
            undo.callback(setattr, matmul, "allow_bf16_reduced_precision_reduction", True)
            matmul.allow_bf16_reduced_precision_reduction = False
        yield


def _disable_legacy_flags(undo: ExitStack, include_cudnn: bool) -> None:
    """Keep torch's older flags consistent with ``fp32_precision``, which is what the kernels read.

    Reading an older flag raises an error while the two disagree, and a model may read one, as by
    ``cudnn.flags``. A flag that raises already is left alone.
    """
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
        if matmul_precision != "highest":
            undo.callback(torch.set_float32_matmul_precision, matmul_precision)
            torch.set_float32_matmul_precision("highest")

    with suppress(RuntimeError):
        if include_cudnn and torch.backends.cudnn.allow_tf32:
            undo.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
            torch.backends.cudnn.allow_tf32 = False


def _restore_precisions(backends: Sequence[Any], precisions: Sequence[str]) -> None:
    """Assign only where the value differs, so that a backend which inherits its precision keeps doing so."""
    for backend, precision in zip(backends, precisions, strict=True):
        if backend.fp32_precision != precision:
            backend.fp32_precision = precision
