"""A constructor spec: how to build a batch of distributions from one row of parameters for each.

A spec is a tree. Its leaves are tensors, which are slices of the row. Its other nodes are distributions,
transforms and lists of them. For example, ``Independent(Normal(loc, scale), 1)`` over two coordinates has
the row ``[loc_0, scale_0, loc_1, scale_1]``, and the spec

    Independent
        base_distribution: Normal, repeated (2,)
            loc: Tensor
            scale: Tensor

Torch's distributions are built by their constructors, from parameters that vary independently. Other
distributions, and all transforms, are *cloned*: their attributes are set without calling the constructor.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core import compat


@dataclass(frozen=True)
class ConstructorSpec:
    """How to build a tensor, distribution, transform or list from rows of parameters.

    Attributes:
        cls: The class to build.
        inner_shape: The object's axes after the leading axes of the rows. Each index along them is a *copy*,
            whose parameters are one contiguous stretch of the row.
        children: The specs of the arguments that are built from a copy's parameters, in the row's order.
        constants: The other arguments.
        cloned: Whether ``children`` and ``constants`` are attributes, and not arguments of the constructor.
    """

    cls: type
    inner_shape: torch.Size = field(default_factory=torch.Size)
    children: Mapping[Any, "ConstructorSpec"] = field(default_factory=dict)
    constants: Mapping[Any, Any] = field(default_factory=dict)
    cloned: bool = False

    @cached_property
    def copy_width(self) -> int:
        """The number of parameters of one copy."""
        if self.cls is Tensor:
            return 1
        return sum(child.width for child in self.children.values())

    @property
    def width(self) -> int:
        """The number of parameters in a row."""
        return self.inner_shape.numel() * self.copy_width

    @property
    def has_clones(self) -> bool:
        """Whether any node of the tree is cloned."""
        return any(node.cloned for node in self.walk())

    def walk(self) -> Iterator["ConstructorSpec"]:
        """Yield this spec and all its descendants, parents first."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def build(self, rows: Tensor, validate: bool = False) -> Any:
        """Build the object from ``(..., width)``. ``validate`` is the constructors' ``validate_args``."""
        rows = rows.reshape(*rows.shape[:-1], *self.inner_shape, self.copy_width)
        if self.cls is Tensor:
            return rows[..., 0].to(self.constants.get("dtype", rows.dtype))

        arguments = dict(self.constants)
        if self.children:
            slices = rows.split([child.width for child in self.children.values()], -1)
            for (name, child), child_rows in zip(self.children.items(), slices, strict=True):
                arguments[name] = child.build(child_rows, validate)

        if self.cls is list:
            return [arguments[index] for index in range(len(arguments))]
        if self.cloned:
            clone: Any = object.__new__(self.cls)
            vars(clone).update(arguments)
            compat.set_batch_shape(clone, rows.shape[:-1])
            return clone

        if "scale_tril" in arguments:
            arguments["scale_tril"] = arguments["scale_tril"].tril()
        if self.cls is td.Multinomial:  # its constructor takes one integer for all rows
            arguments["total_count"] = int(arguments["total_count"].detach().max()) if rows.numel() else 1
        return self.cls(**arguments, validate_args=validate)
