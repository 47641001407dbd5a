"""Run a model with other weights, without changing it and without a second copy of it.

Each operation that is about to use a parameter gets the other values in its place. Hooks on modules would
miss a weight that is used outside its module, as Mamba's are.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_KEPT_BYTES = 2**31  # of dequantized weights, which stay on the CPU for the next batch
_RECENT = 4  # weights that stay on their device, since a loop over experts indexes the same few many times
_VIEWS = ("T", "mT", "data")  # the attributes of a tensor that have its values


def has_half_precision(parameter: Tensor) -> bool:
    """Whether a parameter is in float16 or bfloat16."""
    return parameter.dtype in (torch.float16, torch.bfloat16)


class Substitution(TorchFunctionMode):
    """Hands quantized values to every operation that is given one of a model's parameters.

    Args:
        model: The model.
        weights: For each parameter to quantize, a function from its values to the new ones.
        in_float32: Whether all parameters of half precision are handed over in float32.
    """

    def __init__(
        self, model: nn.Module, weights: Mapping[str, Callable[[Tensor], Tensor]], *, in_float32: bool
    ) -> None:
        super().__init__()
        self._model = model
        self._quantize = {id(model.get_parameter(name)): function for name, function in weights.items()}
        self._widened = {
            id(weight) for weight in model.parameters() if in_float32 and has_half_precision(weight)
        }
        self._replaced = self._widened | self._quantize.keys()
        self._recent: OrderedDict[int, Tensor] = OrderedDict()
        self._kept: dict[int, Tensor] = {}
        self._room = _KEPT_BYTES

    @contextmanager
    def within_forward(self) -> Iterator[None]:
        """Substitute only while the model runs, and not in the checks around it."""
        with ExitStack() as undo, ExitStack() as mode:

            def enter(*_: object) -> None:
                mode.enter_context(self)

            def leave(*_: object) -> None:
                mode.close()

            undo.enter_context(self._model.register_forward_pre_hook(enter))
            undo.enter_context(self._model.register_forward_hook(leave, always_call=True))
            undo.callback(self._recent.clear)
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        attribute = getattr(func, "__self__").__name__ if name == "__get__" else None  # noqa: B009
        if attribute == "dtype" and id(args[0]) in self._widened:
            return torch.float32
        if name == "__set__" or attribute not in (None, *_VIEWS):
            return func(*args, **kwargs)
        return func(*self._replace(args), **{key: self._replace(value) for key, value in kwargs.items()})

    def _replace(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replace, value))
        key = id(value)
        if key not in self._replaced or 0 in value.stride():  # an offloaded weight that is not loaded
            return value

        if key not in self._recent:
            if len(self._recent) == _RECENT:
                self._recent.popitem(last=False)
            self._recent[key] = self._substitute(value)
        self._recent.move_to_end(key)
        return self._recent[key]

    def _substitute(self, parameter: Tensor) -> Tensor:
        key = id(parameter)
        if key in self._kept:
            return self._kept[key].to(parameter.device)

        values = parameter.detach().float() if key in self._widened else parameter.detach()
        if key in self._quantize:
            values = self._quantize[key](values).to(values).view_as(values)
            # The first ones stay. Every batch asks in the same order, so the latest would never be of use.
            if values.nbytes <= self._room:
                self._kept[key] = values.cpu()
                self._room -= values.nbytes
        return values
