"""Describe the public interface as plain values, and find what one description breaks of another.

Entries are named as a user reaches them, so modules and private classes are free to move.
"""

import dataclasses
import inspect
from contextlib import suppress

import click
import torch

import infometric as im
from infometric.cli import main

SUBMODULES = ("bounds", "distances", "families", "losses", "optim", "plot")
OPERATORS = "add radd sub mul rmul truediv neg matmul rmatmul float call len iter getitem eq hash".split()  # noqa: SIM905
# Members of public classes that only the library itself uses. No release's manual names them.
UNDOCUMENTED = {
    *("any_geometry", "assess", "directions", "second_order", "terms", "yields"),  # of estimators
    *("parts", "read", "reads_batch", "reads_pair", "sampled"),  # of families
    *("absolute", "between", "given"),  # of distances
    *("by_module", "home", "homes"),  # of a layout
    "sketch",  # of an expansion
}
TRIAL_VALUES = ("-1", "0", "0.5", "1", "1000000", "text")


def describe():
    entries = {}
    for module in (im, *(getattr(im, name) for name in SUBMODULES)):
        entries[module.__name__] = {"names": sorted(module.__all__)}
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing):
                entries[f"{module.__name__}.{name}"] = describe_class(thing)
            elif callable(thing):
                entries[f"{module.__name__}.{name}"] = describe_call(thing)
    entries |= {name: describe_object(thing) for name, thing in objects().items()}
    entries["$ infometric"] = describe_command(main)
    for name in main.list_commands(context := click.Context(main)):
        entries[f"$ infometric {name}"] = describe_command(main.get_command(context, name))
    return entries


def breaks(released, today, place=()):
    """A line for each thing in ``released`` that ``today`` no longer honours. Additions are fine."""
    if isinstance(released, dict):
        for key, part in released.items():
            if key in today:
                yield from breaks(part, today[key], (*place, key))
            else:
                yield f"{' > '.join((*place, key))} is gone"
        return
    if not isinstance(released, list):
        kept = today == released
    elif place[-1] == "positional":
        kept = today[: len(released)] == released
    elif place[-1] in ("required", "abstract"):
        kept = set(today) <= set(released)
    else:
        kept = set(today) >= set(released)
    if not kept:
        yield f"{' > '.join(place)} was {released}, and is {today}"


def describe_call(function):
    every = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "keywords": [p.name for p in named if p.kind != p.POSITIONAL_ONLY]
        + ["*" if p.kind == p.VAR_POSITIONAL else "**" for p in every if p not in named],
        "required": [p.name for p in named if p.default is p.empty],
        "defaults": {p.name: repr(p.default) for p in named if p.default is not p.empty},
    }


def describe_class(cls):
    entry = describe_members(cls)
    abstract = sorted(getattr(cls, "__abstractmethods__", ()))
    if not any(name.startswith("_") for name in abstract):  # or it is not for users to build or subclass
        entry["abstract"] = abstract
        if not issubclass(cls, BaseException):
            entry["constructor"] = describe_call(cls)
    return entry


def describe_object(thing):
    entry = describe_members(type(thing))
    assigned = [name for name in getattr(thing, "__dict__", ()) if not name.startswith("_")]
    entry["attributes"] = sorted({*entry["attributes"], *assigned} - UNDOCUMENTED)
    if isinstance(thing, tuple):
        entry["positional"] = list(thing._fields)
    if isinstance(thing, im.Metric):  # beyond Metric's own, its private subclass adds only these
        entry = {"attributes": [name for name in ("layout", "provenance", "structure") if name in assigned]}
    return entry


def describe_members(cls):
    """What a class defines or inherits, but for what comes from torch or Python."""
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "infometric"]
    defined = {name for base in ours for name in vars(base) if not name.startswith("__") or vars(base)[name]}
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    names = sorted(name for name in {*defined, *fields} - UNDOCUMENTED if not name.startswith("_"))
    methods = [name for name in names if name not in fields and callable(getattr(cls, name))]
    return {
        "bases": sorted(base.__name__ for base in cls.__mro__[1:-1] if is_public(base)),
        "fields": [name for name in fields if name in names],
        "attributes": [name for name in names if name not in methods],
        "operators": [name for name in OPERATORS if f"__{name}__" in defined],
        "methods": {name: describe_call(getattr(cls, name)) for name in methods},
    }


def is_public(cls):
    modules = (im, torch.optim, *(getattr(im, name) for name in SUBMODULES))
    return cls.__module__ == "builtins" or any(
        cls.__name__ in module.__all__ and getattr(module, cls.__name__) is cls for module in modules
    )


def objects():
    """What calls return that has no public class, and objects that set attributes when they are built."""
    model, inputs = torch.nn.Linear(2, 3), torch.eye(2)
    info = im.fisher(model, inputs, "categorical")
    return {
        "fisher()": info,
        "fisher().layout": info.layout,
        "fisher().provenance": info.provenance,
        "fisher().solve_with_report()": info.solve_with_report(torch.ones(9), damping=1.0),
        "approximation_error()": im.approximation_error(info, info),
        "advise().options[0]": im.advise(model, inputs, "categorical").options[0],
        "residual()": im.residual("categorical", inputs),
        "ChangeOfCoordinates()": im.ChangeOfCoordinates(torch.exp, torch.ones(2)),
        "distances.Euclidean()": im.distances.Euclidean(inputs),
        "distances.Matrix()": im.distances.Matrix(1 - inputs),
        "distances.Ordinal()": im.distances.Ordinal(),
    }


def describe_command(command):
    parameters = command.params
    arguments = [p for p in parameters if isinstance(p, click.Argument)]
    options = [p for p in parameters if isinstance(p, click.Option)]
    return {
        "positional": [f"{p.name.upper()}{'...' * (p.nargs != 1)}" for p in arguments],
        "required": [
            p.name.upper() if p in arguments else max(p.opts, key=len) for p in parameters if p.required
        ],
        "help": command.context_settings.get("help_option_names", []),
        "options": {
            flag: describe_option(p, flag) for p in options for flag in sorted(p.opts + p.secondary_opts)
        },
    }


def describe_option(option, flag):
    entry = {"spellings": sorted(option.opts if flag in option.opts else option.secondary_opts)}
    default = option.to_info_dict()["default"]
    if option.is_flag:
        return entry | {"takes": "nothing", "on by default": default == (flag in option.opts)}
    choices = list(getattr(option.type, "choices", ()))
    accepted = []
    for value in (*choices, *map(str.upper, choices), *TRIAL_VALUES):
        with suppress(click.BadParameter):
            option.type(value)
            accepted.append(value)
    return entry | {
        "takes": "a value each time" if option.multiple else "a value",
        "default": None if default is None else str(option.type(default)),
        "accepts": accepted,
    }
