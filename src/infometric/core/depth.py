"""Find a model's repeated blocks, such as a transformer's layers, from the numbers in its parameter names.

Summaries and plots use this to arrange parameters by their depth and by their role within a block.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import combinations
from string import digits

_NamePath = tuple[str, ...]  # the name of a module or a parameter, split at its dots

_MAX_DEPTH_LEVELS = 2  # stages, and the blocks within a stage


@dataclass(frozen=True)
class ParameterLocation:
    """Where a parameter is in its model.

    Attributes:
        pattern: Its name with ``*`` for the number of its block. Parameters with the same role share this.
        stack: The name of its outermost block, without the number; empty if it is in no block.
        depth: The numbers of its stage and its block. In a mixture of experts, an expert has those of the
            block that holds it.
    """

    pattern: str
    stack: str
    depth: tuple[str, ...]


def locate_parameters(names: Collection[str]) -> dict[str, ParameterLocation]:
    """Locate each of a model's parameters, given all their names.

    >>> locations = locate_parameters(["h.0.fc.weight", "h.1.fc.weight", "head.0.weight", "head.2.weight"])
    >>> locations["h.1.fc.weight"]
    ParameterLocation(pattern='h.*.fc.weight', stack='h.', depth=('1',))
    >>> locations["head.2.weight"].pattern
    'head.2.weight'
    """
    paths = {name: tuple(name.split(".")) for name in names}
    blocks = _find_blocks(paths.values())
    return {name: _locate(path, blocks) for name, path in paths.items()}


def _find_blocks(parameter_paths: Collection[_NamePath]) -> set[_NamePath]:
    """The numbered modules that are repeated blocks.

    The members of a list, such as ``h.0`` and ``h.1``, are blocks if they hold further modules, and some
    member has all the parameter names that another has, ignoring numbers.
    """
    # For each list of modules, and each of its members, the names of the parameters within that member.
    contents: dict[_NamePath, dict[str, set[_NamePath]]] = defaultdict(lambda: defaultdict(set))
    candidates = set()
    for path in parameter_paths:
        for module in _numbered_modules(path[:-2]):  # not the parameter's direct module
            name_within = _without_numbers(path[len(module) :])
            contents[_without_numbers(module)][module[-1]].add(name_within)
            candidates.add(module)

    repeated_lists = set()
    for module_list, members in contents.items():
        if any(first <= second or second <= first for first, second in combinations(members.values(), 2)):
            repeated_lists.add(module_list)
    return {module for module in candidates if _without_numbers(module) in repeated_lists}


def _locate(path: _NamePath, blocks: set[_NamePath]) -> ParameterLocation:
    pattern = list(path)
    stack = ""
    depth: list[str] = []
    for module in _numbered_modules(path[:-1]):
        if module not in blocks:
            continue

        stem = module[-1].rstrip(digits)
        is_expert = "expert" in "".join(module[-2:]).lower()
        if is_expert:
            pattern[len(module) - 1] = stem + "*"
        elif len(depth) < _MAX_DEPTH_LEVELS:
            pattern[len(module) - 1] = stem + "*"
            if not depth:
                stack = ".".join([*module[:-1], stem])
            depth.append(module[-1].removeprefix(stem))
    return ParameterLocation(".".join(pattern), stack, tuple(depth))


def _numbered_modules(path: _NamePath) -> Iterator[_NamePath]:
    """The modules along a path that could be blocks, outermost first.

    A name such as ``layer1`` could be a block. But within a list of blocks, ``fc1`` names a role instead.
    """
    within_list = False
    for length, name in enumerate(path, start=1):
        stem = name.rstrip(digits)
        is_numbered = stem != name
        is_list_index = not stem
        if is_numbered and (is_list_index or not within_list or "expert" in stem):
            yield path[:length]
        within_list = within_list or is_list_index


def _without_numbers(path: _NamePath) -> _NamePath:
    return tuple(name.rstrip(digits) for name in path)
