"""Check the fast path against plain autograd, once a run."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.graph import op_name, shape_of
from infometric.core.numerics import absmax, upcast
from infometric.core.random import keyed_generator, signs_like
from infometric.engine.backward import FastPath, Stream
from infometric.engine.gradients import Gradient
from infometric.engine.plan import Plan, make_plan

_ALL = 2**25  # numbers of the parameters nearest the output, which are all checked


def audit(output: Tensor, parameters: Mapping[str, Tensor], tolerance: float) -> set[str]:
    """The parameters whose fast gradient for the last example of ``output`` is not autograd's.

    The plan should rule that out. This guards against what it cannot see: hooks that change
    gradients, and operations that behave differently in another release of torch. In a large model,
    one parameter answers for all that are used in the same way.
    """
    plan = make_plan(output, parameters)
    kinds = _kinds(plan, parameters)
    if not (names := _sample(kinds, parameters, alone=len(output) == 1)):
        return set()
    plain, figures = dict[str, Tensor](), {}

    def differentiate(vector: Tensor) -> None:
        sampled = [parameters[name] for name in names]
        found = torch.autograd.grad(output, sampled, vector, retain_graph=True, materialize_grads=True)
        plain.update(zip(names, found, strict=True))

    def compare(gradients: dict[str, Gradient]) -> None:
        for name in gradients.keys() & plain.keys():
            expected = plain.pop(name).to_dense().reshape(-1)
            gaps = [
                absmax(tile.view(-1).sub_(expected[span]))
                for _, span, tile in gradients[name].tiles(expected)
            ]
            gap = absmax(torch.stack(gaps)) if gaps else absmax(expected)
            figures[name] = torch.stack([upcast(gap), upcast(absmax(expected))]).to(output.device)

    sites = [site for site in plan.sites if not site.sources.isdisjoint(names)]
    path = FastPath(output, replace(plan, sites=sites), parameters)
    vector, last = _random_like(output), slice(len(output) - 1, len(output))
    if len(output) == 1:  # one backward pass serves both
        pulled = path.pull([vector], backward=differentiate)
    else:
        others = vector[:-1].clone()
        vector[:-1] = 0
        differentiate(vector)
        vector[:-1] = others
        del others
        stream = Stream(lambda own: compare({n: part.select(last) for n, part in own.items()}), "module")
        pulled = path.pull([vector], None, stream)
    compare(path.collect(pulled, 1, last))
    gaps, sizes = torch.stack([figures[name] for name in names]).T
    # A gradient that is truly zero, such as that of attention's key bias, is all rounding.
    wrong = (gaps > tolerance * (sizes + 1e-2 * sizes.nan_to_num(0, 0, 0).max())).tolist()
    failed = {name for name, differs in zip(names, wrong, strict=True) if differs}
    suspect = {kinds[name] for name in failed}
    return failed | {name for name in kinds.keys() - names if kinds[name] in suspect}


def _random_like(output: Tensor) -> Tensor:
    """Signs are quick to draw over a vocabulary. Their sizes vary, so that sums of them do not cancel."""
    generator = keyed_generator(output.device, 0)
    sizes = torch.empty_like(output[:, :1]).uniform_(0.5, 1.5, generator=generator)
    return signs_like(output, generator).mul_(sizes)


def _kinds(plan: Plan, parameters: Mapping[str, Tensor]) -> dict[str, Hashable]:
    """How each parameter of the fast path is used, in the order in which backward is done with them."""
    uses = defaultdict[str, list[Hashable]](list)
    for site in plan.sites:
        node = site.use.node
        for name in sorted(site.sources - plan.general):
            form = op_name(node), site.use.slot, shape_of((node, 0)), site.direct, site.transposed
            uses[name] = [*uses.pop(name, ()), form]
    return {
        name: name if parameters[name]._backward_hooks else (parameters[name].shape, *forms)
        for name, forms in uses.items()
    }


def _sample(kinds: Mapping[str, Hashable], parameters: Mapping[str, Tensor], alone: bool) -> list[str]:
    """Those near the output, those with hooks, and one of each kind.

    For an example ``alone``, which leaves no doubt about whose a gradient is, only kinds near the output.
    """
    reach = sum(parameters[name].numel() for name in kinds) // (16 if alone else 1)
    seen, names, passed = set(), [], 0
    for name, kind in kinds.items():
        if (
            passed + parameters[name].numel() <= _ALL
            or kind == name
            or (passed <= reach and kind not in seen)
        ):
            seen.add(kind)
            names.append(name)
        passed += parameters[name].numel()
    return names
