"""Find out whether a model calls ``torch.utils.checkpoint``, without patching torch.

A model may import that function under any name, and may call it on only some batches, so inspecting the model
cannot tell. Instead, each torch operation of a forward pass checks whether torch's checkpointing code is on
its call stack. Once it is, that one pass is discarded, and it and all later ones run with the patch that
`checkpointing` needs. A model that never checkpoints sees neither a patch nor an extra pass.

Operations in a model's worker threads are not seen that way. So each layer with parameters makes the same
check when another thread calls it. If one is in a checkpoint, all threads are patched. That leaves a worker's
checkpoint around a plain function, which runs unpatched. A reentrant one would hide its parameters, so
the two ``refuse_reentrant_checkpoint`` functions look for the traces that it leaves.
"""

import inspect
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from infometric.core.compat import may_have_saved_tensors_hooks, parameter_table
from infometric.core.errors import ModelError
from infometric.core.graph import Node, reverse_topological
from infometric.model.checkpointing import ActivationCheckpointing, PatchScope

T = TypeVar("T")

# Every frame of torch's checkpointing code, reentrant or not, has these globals.
_CHECKPOINT_GLOBALS = inspect.unwrap(checkpoint).__globals__

# Torch's reentrant checkpoint either adds this node to the graph, or gives a warning that starts like this.
_REENTRANT_NODE = "CheckpointFunctionBackward"
_REENTRANT_WARNING = "None of the inputs have requires_grad"


class CheckpointDetector:
    """Runs a model's forward passes, and remembers in which threads they have used a checkpoint."""

    def __init__(self) -> None:
        self._scope = PatchScope.NO_THREAD
        self._calling_thread = threading.get_ident()
        self._outermost_frame: FrameType | None = None  # set while a forward pass is being watched
        self._after_pass = ExitStack()

    def run(self, forward: Callable[[], T], checkpointing: ActivationCheckpointing) -> T:
        """Call ``forward``, with its checkpoints run by ``checkpointing`` if it is known or found to use any.

        ``forward`` must arrange for `inspect_stack` to be called before each torch operation.
        """
        while True:
            patched = self._scope
            checkpointing.intercept(patched)
            self._calling_thread = threading.get_ident()
            self._outermost_frame = inspect.currentframe()
            try:
                # The pass runs to its end, since aborting it could leave the model's state half updated.
                result = forward()
                if self._scope == patched:
                    return result
                del result
            except Exception as error:
                if self._scope == patched and _passed_through_checkpoint(error):
                    self._scope = PatchScope.ALL_THREADS  # it may be a worker's, which went unseen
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

    def watch_worker_threads(self, undo: ExitStack, model: nn.Module) -> None:
        """Until ``undo`` closes, layers with parameters look for a checkpoint if a worker calls them."""

        def inspect_worker_stack(*_: object) -> None:
            if self._outermost_frame is None or threading.get_ident() == self._calling_thread:
                return
            if _is_within_checkpoint(outermost=None):
                self._scope = PatchScope.ALL_THREADS

        for module in model.modules():
            if parameter_table(module) and not isinstance(module, torch.jit.ScriptModule):  # it takes no hook
                undo.enter_context(module.register_forward_pre_hook(inspect_worker_stack))


def refuse_reentrant_checkpoint_node(nodes: Sequence[Node], parameters: Iterable[Tensor]) -> None:
    """Raise if a graph has torch's reentrant checkpoint in it, unless all the parameters come after that."""
    checkpoints = [node for node in nodes if type(node).__name__ == _REENTRANT_NODE]
    if not checkpoints:
        return

    earlier = {source for node in checkpoints for source, _ in reverse_topological(node)}
    later_leaf_ids = {id(getattr(node, "variable", None)) for node in nodes if node not in earlier}
    if not later_leaf_ids.issuperset(map(id, parameters)):
        raise _hidden_parameters_error()


def refuse_reentrant_checkpoint_call(forward: Callable[[], object]) -> None:
    """Make a forward pass without gradients, and raise if any thread runs torch's reentrant checkpoint."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        forward()
    if any(str(warning.message).startswith(_REENTRANT_WARNING) for warning in caught):
        raise _hidden_parameters_error()


def _hidden_parameters_error() -> ModelError:
    return ModelError(
        "A reentrant checkpoint hides the parameters that it uses from autograd's graph, so their "
        "per-example gradients cannot be computed.\nSwitch activation checkpointing off. If the model "
        "checkpoints in a worker thread, it is enough to call its layers as modules within the checkpoint."
    )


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
