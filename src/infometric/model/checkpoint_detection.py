"""Find out whether a model calls ``torch.utils.checkpoint``, without patching torch.

A model may import that function under any name, and may call it on only some batches, so inspecting the model
cannot tell. Instead, each torch operation of a forward pass checks whether torch's checkpointing code is on
its call stack. Once it is, that one pass is discarded, and it and all later ones run with the patch that
`checkpointing` needs. A model that never checkpoints sees neither a patch nor an extra pass.

Operations in a model's worker threads are not seen that way. So each layer with parameters makes the same
check when another thread calls it. If one is in a checkpoint, all threads are patched.

That leaves a worker's checkpoint around a plain function, which always leaves one of three traces:

- A reentrant one with no input that requires a gradient gives a warning. Then all threads are patched too.
  The warning's thread is not known, so one from an unrelated thread during a pass has the same effect.
- Any other reentrant one adds a node to the graph, which `refuse_reentrant_checkpoint` finds.
- A non-reentrant one fails when its saved tensors are read twice (see `explaining_checkpoint_errors`).
"""

import inspect
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

from infometric.core.compat import may_have_saved_tensors_hooks
from infometric.core.errors import ModelError
from infometric.core.graph import Node
from infometric.core.layout import abridge
from infometric.model.checkpointing import ActivationCheckpointing, PatchScope

T = TypeVar("T")

# Every frame of torch's checkpointing code, reentrant or not, has these globals.
_CHECKPOINT_GLOBALS = inspect.unwrap(checkpoint).__globals__

# Torch's reentrant checkpoint either adds this node to the graph, or gives a warning that starts like this.
_REENTRANT_NODE = "CheckpointFunctionBackward"
_REENTRANT_WARNING = "None of the inputs have requires_grad"
_HAS_WARNED = "infometric: a reentrant checkpoint has warned"  # a key of a node's metadata

_REMEDY = (
    "Switch activation checkpointing off. If the model checkpoints in a worker thread, it is enough to call "
    "its layers as modules within the checkpoint."
)


class CheckpointDetector:
    """Runs a model's forward passes, and remembers in which threads they have used a checkpoint."""

    def __init__(self) -> None:
        self._scope = PatchScope.NO_THREAD
        self._outermost_frame: FrameType | None = None  # set while a forward pass is being watched
        self._after_pass = ExitStack()

    def run(self, forward: Callable[[], T], checkpointing: ActivationCheckpointing) -> T:
        """Call ``forward``, with its checkpoints run by ``checkpointing`` if it is known or found to use any.

        ``forward`` must arrange for `inspect_stack` to be called before each torch operation.
        """
        while True:
            patched = self._scope
            checkpointing.intercept(patched)
            self._outermost_frame = inspect.currentframe()
            try:
                self._watch_worker_threads(checkpointing.layers)
                _take_warning_trace()

                # The pass runs to its end, since aborting it could leave the model's state half updated.
                result = forward()
                if self._scope == patched and _take_warning_trace():
                    self._scope = PatchScope.ALL_THREADS
                if self._scope == patched:
                    return result
                del result
            except Exception as error:
                unseen = self._scope == PatchScope.NO_THREAD and _passed_through_checkpoint(error)
                if unseen or (self._scope == patched and _take_warning_trace()):
                    self._scope = PatchScope.ALL_THREADS
                # If a checkpoint ran without the patch, torch's implementation may be what failed.
                if self._scope == patched:
                    raise
            finally:
                self._outermost_frame = None
                self._after_pass.close()

    def inspect_stack(self) -> None:
        """Check whether the current torch operation was called from within a checkpoint."""
        outermost = self._outermost_frame
        if outermost is None or self._scope != PatchScope.NO_THREAD:
            return
        # A reentrant checkpoint disables autograd and the other kind installs hooks, so most operations can
        # skip the walk up the stack.
        if torch.is_grad_enabled() and not may_have_saved_tensors_hooks():
            return

        if _is_within_checkpoint(outermost):
            self._scope = max(self._scope, PatchScope.CALLING_THREAD)  # a worker may have set it meanwhile
            # This pass is discarded, so a warning about its gradients would be wrong.
            self._after_pass.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", message=_REENTRANT_WARNING)

    def _watch_worker_threads(self, layers: Iterable[nn.Module]) -> None:
        """For this pass, layers with parameters look for a checkpoint if another thread calls them."""
        calling_thread = threading.get_ident()

        def inspect_worker_stack(*_: object) -> None:
            if threading.get_ident() != calling_thread and _is_within_checkpoint(outermost=None):
                self._scope = PatchScope.ALL_THREADS

        for layer in layers:
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hook
                self._after_pass.enter_context(layer.register_forward_pre_hook(inspect_worker_stack))


def refuse_reentrant_checkpoint(nodes: Iterable[Node]) -> None:
    """Raise if a graph has torch's reentrant checkpoint, within which any parameter may have been used."""
    if any(type(node).__name__ == _REENTRANT_NODE for node in nodes):
        raise ModelError(
            "A reentrant checkpoint hides the parameters that it uses from autograd's graph, so their "
            f"per-example gradients cannot be computed.\n{_REMEDY}"
        )


def refuse_traceless_checkpoint(node: Node, unreached: Collection[str]) -> None:
    """Raise if a finished graph, which ends in ``node``, may lack some parameters because of a checkpoint.

    A reentrant checkpoint with no input that requires a gradient leaves nothing in the graph, but torch has
    warned of it. The graph remembers that, and the next one does not inherit it.
    """
    if unreached and (node.metadata.get(_HAS_WARNED) or _take_warning_trace()):
        node.metadata[_HAS_WARNED] = True
        raise ModelError(
            f"Autograd's graph lacks {abridge(list(unreached))}, and a reentrant checkpoint has just run "
            "with no input that requires a gradient, which hides the parameters that it uses.\n"
            "Pass use_reentrant=False to it, or leave out the parameters that are really unused."
        )


@contextmanager
def explaining_checkpoint_errors() -> Iterator[None]:
    """Add the remedy to the error of an unpatched non-reentrant checkpoint, which cannot be read twice."""
    try:
        yield
    except CheckpointError as error:
        error.add_note(_REMEDY)
        raise


def _take_warning_trace() -> bool:
    """Whether torch's checkpointing code has warned, in any thread, since the last call.

    Python gives a module a registry when it first warns, whatever the filters are, and makes a new one if it
    is gone. Catching the warnings instead would change the filters of the whole process.
    """
    return _CHECKPOINT_GLOBALS.pop("__warningregistry__", None) is not None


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
