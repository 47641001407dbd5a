"""Find the user's code inside an output distribution (a family) or a distance between outputs.

A resumed run must use the same code as the saved one. A ``repr`` cannot show that, so checkpoints call the
code and compare its results. `preserve_random_states` keeps those calls from changing the run's random draws.
"""

import dataclasses
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from infometric.core.random import global_states, with_global_states
from infometric.geometry.batch_values import BatchValue
from infometric.geometry.energetic.base import EnergeticGeometry
from infometric.geometry.energetic.distances import Distance
from infometric.geometry.families.base import Family
from infometric.geometry.families.distributions.family import Distribution


def is_library_code(code: object) -> bool:
    """Whether a function, a class or an object's class is defined in this package."""
    return str(getattr(code, "__module__", "")).partition(".")[0] == "infometric"


def user_code_in(component: object) -> Iterator[object]:
    """Yield the user's functions, and objects of the user's subclasses, at any depth of ``component``.

    A function of the batch, as in ``Gaussian(std=function)``, comes in its `BatchValue` wrapper. A
    `Distribution` family always counts, because the user's function or else their model chooses its class of
    ``torch.distributions``.
    """
    if isinstance(component, Distribution):
        yield component
    elif isinstance(component, Mapping):  # one for each of a model's output heads
        for head in component.values():
            yield from user_code_in(head)
    elif isinstance(component, Family | EnergeticGeometry | Distance) and is_library_code(component):
        # A built-in class is not the user's code, but its attributes may be.
        for attribute in _attributes(component):
            yield from user_code_in(attribute)
    elif isinstance(component, Family | EnergeticGeometry | Distance | BatchValue) or callable(component):
        yield component


@contextmanager
def preserve_random_states(device: torch.device) -> Iterator[None]:
    """On leaving, restore the global random states of torch, NumPy and Python."""
    with ExitStack() as undo:
        undo.enter_context(with_global_states(global_states([device])))
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        yield


def _attributes(component: object) -> list[object]:
    if dataclasses.is_dataclass(component):
        # Fields that take no part in comparisons are caches.
        return [getattr(component, field.name) for field in dataclasses.fields(component) if field.compare]
    return list(vars(component).values())
