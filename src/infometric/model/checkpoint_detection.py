"""Find out whether a model calls ``torch.utils.checkpoint``, without patching torch.

A model may import that function under any name, and may call it on only some batches, so inspecting the model
cannot tell. Instead, each torch operation of a forward pass checks whether torch's checkpointing code is on
its call stack. Once it is, that one pass is discarded, and it and all later ones run with the patch that
`checkpointing` needs. A model that never checkpoints sees neither a patch nor an extra pass.

Operations in a model's worker threads are not seen that way. So in the first pass, each layer with parameters
makes the same check when it is called in another thread. If one is in a checkpoint, all threads are patched.
"""

import inspect
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from infometric.core.compat import may_have_saved_tensors_hooks, parameter_table
from infometric.model.checkpointing import ActivationCheckpointing

T = TypeVar("T")

# Every frame of torch's checkpointing code, reentrant or not, has these globals.
_CHECKPOINT_GLOBALS = inspect.unwrap(checkpoint).__globals__


class CheckpointDetector:
    """Runs a model's forward passes, and remembers whether any of them has used a checkpoint."""

    def __init__(self) -> None:
        self._detected = False
        self._in_worker_threads = False
        self._is_first_pass = True
        self._outermost_frame: FrameType | None = None  # set while a forward pass is being watched
        self._cleanup = ExitStack()

    def run(self, forward: Callable[[], T], checkpointing: ActivationCheckpointing) -> T:
        """Call ``forward``, with its checkpoints run by ``checkpointing`` if it is known or found to use any.

        ``forward`` must arrange for `inspect_stack` to be called before each torch operation.
        """
        if not self._detected:
            self._outermost_frame = inspect.currentframe()
            try:
                if self._is_first_pass:
                    self._is_first_pass = False
                    self._watch_worker_threads(checkpointing.model)

                # The pass runs to its end, since aborting it could leave the model's state half updated.
                result = forward()
                if not self._detected:
                    return result
                del result
            except Exception as error:
                # In a pass that checkpoints, torch's implementation may be what failed, so it is run again.
                if not self._detected:
                    if not _passed_through_checkpoint(error):
                        raise
                    self._detected = True
                    self._in_worker_threads = True  # presumably, since none was detected in this thread
            finally:
                self._outermost_frame = None
                self._cleanup.close()

        checkpointing.intercept(all_threads=self._in_worker_threads)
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

        if _is_within_checkpoint(outermost):
            self._detected = True
            self._silence_missing_gradients()

    def _watch_worker_threads(self, model: nn.Module) -> None:
        """For this pass, have layers with parameters look for a checkpoint if another thread calls them."""
        calling_thread = threading.get_ident()

        def inspect_worker_stack(*_: object) -> None:
            if threading.get_ident() != calling_thread and _is_within_checkpoint(outermost=None):
                self._detected = True
                self._in_worker_threads = True

        for module in model.modules():
            if parameter_table(module) and not isinstance(module, torch.jit.ScriptModule):  # it takes no hook
                self._cleanup.enter_context(module.register_forward_pre_hook(inspect_worker_stack))

    def _silence_missing_gradients(self) -> None:
        """Hide torch's warning that a reentrant checkpoint gets no gradients: the pass is discarded."""
        self._cleanup.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message="None of the inputs have requires_grad")


def _is_within_checkpoint(outermost: FrameType | None) -> bool:
    """Whether torch's checkpointing code is on this thread's call stack, below the ``outermost`` frame."""
    frame = inspect.currentframe()
    while frame is not outermost and frame is not None:
        if frame.f_globals is _CHECKPOINT_GLOBALS:
            return True
        frame = frame.f_back
    return False


def _passed_through_checkpoint(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals is _CHECKPOINT_GLOBALS for frame, _ in frames)
