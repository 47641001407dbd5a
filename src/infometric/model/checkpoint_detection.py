"""Find out whether a model calls ``torch.utils.checkpoint``, without patching torch.

A model may import that function under any name, and may call it on only some batches, so inspecting the model
cannot tell. Instead, each torch operation of a forward pass checks whether torch's checkpointing code is on
its call stack. Once it is, that one pass is discarded, and it and all later ones run with the patch that
`checkpointing` needs. A model that never checkpoints sees neither a patch nor an extra pass.
"""

import inspect
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from infometric.core.compat import may_have_saved_tensors_hooks

T = TypeVar("T")

# Every frame of torch's checkpointing code, reentrant or not, has these globals.
_CHECKPOINT_GLOBALS = inspect.unwrap(checkpoint).__globals__


class CheckpointDetector:
    """Runs a model's forward passes, and remembers whether any of them has used a checkpoint."""

    def __init__(self) -> None:
        self._detected = False
        self._outermost_frame: FrameType | None = None  # set while a forward pass is being watched
        self._cleanup = ExitStack()

    def run(self, forward: Callable[[], T], intercept: Callable[[], AbstractContextManager[object]]) -> T:
        """Call ``forward``, within ``intercept()`` if the model is known or found to checkpoint.

        ``forward`` must arrange for `inspect_stack` to be called before each torch operation.
        """
        if not self._detected:
            self._outermost_frame = inspect.currentframe()
            try:
                # The pass runs to its end, since aborting it could leave the model's state half updated.
                result = forward()
                if not self._detected:
                    return result
                del result
            except Exception as error:
                # In a pass that checkpoints, torch's implementation may be what failed, so it is run again.
                self._detected = self._detected or _passed_through_checkpoint(error)
                if not self._detected:
                    raise
            finally:
                self._outermost_frame = None
                self._cleanup.close()

        with intercept():
            return forward()

    def inspect_stack(self) -> None:
        """Check whether the current torch operation was called from within a checkpoint."""
        outermost = self._outermost_frame
        if outermost is None or self._detected:
            return
        # A reentrant checkpoint disables autograd and the other kind installs hooks, so most operations can
        # skip the walk up the stack.
        if torch.is_grad_enabled() and not may_have_saved_tensors_hooks():
            return

        frame = inspect.currentframe()
        while frame is not outermost and frame is not None:
            if frame.f_globals is _CHECKPOINT_GLOBALS:
                self._detected = True
                self._silence_missing_gradients()
                return
            frame = frame.f_back

    def _silence_missing_gradients(self) -> None:
        """Hide torch's warning that a reentrant checkpoint gets no gradients: the pass is discarded."""
        self._cleanup.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message="None of the inputs have requires_grad")


def _passed_through_checkpoint(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals is _CHECKPOINT_GLOBALS for frame, _ in frames)
