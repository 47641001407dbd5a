"""Check the per-example gradients of the fast path (see `backward`) against plain autograd, once a run.

The analysis of the graph in `plan` should rule out any difference. The audit guards against what that cannot
see: hooks that change gradients, and operations that behave differently in another release of torch. It
backpropagates a random vector both ways, and compares the gradients of the last example. In a large model,
one parameter stands for all those that are used in the same way, and more are checked only if one fails.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from infometric.core.compat import has_gradient_hooks, has_node_hooks
from infometric.core.graph import op_name, shape_of
from infometric.core.numerics import absmax, upcast
from infometric.core.random import keyed_generator, signs_like
from infometric.engine.backward import FastPath, GradientConsumer
from infometric.engine.gradients import Gradient
from infometric.engine.plan import Plan
from infometric.engine.plan_cache import get_plan

_ALWAYS_CHECKED = 2**18  # the parameters nearest the output are all checked, up to this many elements
_CHECKED_AFTER_A_FAILURE = 2**25
_SMALL = 2**14  # elements of a parameter, such as a bias, that is checked wherever the backward pass goes

# Takes a parameter's gradient both ways, and gives the largest error and the gradient's largest element.
_Measure = Callable[[Gradient, Tensor], tuple[Tensor, Tensor]]


def audit(output: Tensor, parameters: Mapping[str, Tensor], tolerance: float) -> set[str]:
    """The names of the parameters whose fast path is not to be trusted.

    Those are the ones that differ from autograd by more than the relative ``tolerance``, and the unchecked
    ones that are used in the same way as one of them.
    """
    plan = get_plan(output, parameters)
    signatures = _usage_signatures(plan, parameters)
    single_example = len(output) == 1

    checked = _choose_parameters(signatures, parameters, _ALWAYS_CHECKED, single_example)
    if not _failures(output, plan, parameters, checked, tolerance, _largest_error):
        return set()

    checked = _choose_parameters(signatures, parameters, _CHECKED_AFTER_A_FAILURE, single_example)
    failed = _failures(output, plan, parameters, checked, tolerance, _largest_error_where_finite)
    failed_signatures = {signatures[name] for name in failed}
    unchecked = signatures.keys() - checked
    return failed | {name for name in unchecked if signatures[name] in failed_signatures}


def _failures(
    output: Tensor,
    plan: Plan,
    parameters: Mapping[str, Tensor],
    checked: list[str],
    tolerance: float,
    measure: _Measure,
) -> set[str]:
    if not checked:
        return set()
    sites = [site for site in plan.sites if not site.sources.isdisjoint(checked)]
    comparison = _Comparison(output, {name: parameters[name] for name in checked}, measure)
    comparison.run(FastPath(output, replace(plan, sites=sites), parameters))
    return comparison.failures(tolerance)


class _Comparison:
    """The last example's gradients of some parameters, from autograd and from the fast path."""

    def __init__(self, output: Tensor, parameters: Mapping[str, Tensor], measure: _Measure) -> None:
        self._output = output
        self._measure = measure
        self._parameters = parameters
        self._last_example = slice(len(output) - 1, len(output))
        self._expected: dict[str, Tensor] = {}  # autograd's gradients, each until it has been compared
        self._results: dict[str, Tensor] = {}  # the largest error, and the largest element of the gradient

    def run(self, fast_path: FastPath) -> None:
        """Compute the gradients both ways, and record their differences."""
        vector = _random_like(self._output)
        if len(self._output) == 1:  # one backward pass serves both
            remaining = fast_path.pull_back([vector], backward=self._run_autograd)
        else:
            # Autograd sums over the examples, so it gets the last one's vector alone. The fast path gets them
            # all, and must keep them apart.
            other_examples = vector[:-1].clone()
            vector[:-1] = 0
            self._run_autograd(vector)
            vector[:-1] = other_examples
            del other_examples
            consumer = GradientConsumer(self._compare_last, grouping="module")
            remaining = fast_path.pull_back([vector], consumer=consumer)
        self._compare(fast_path.collect(remaining, directions=1, examples=self._last_example))

    def failures(self, tolerance: float) -> set[str]:
        """The parameters whose error is too large, found in one host synchronisation."""
        errors, sizes = torch.stack([self._results[name] for name in self._parameters]).T
        # A gradient that is truly zero, such as that of attention's key bias, is all rounding error.
        floor = 1e-2 * sizes.nan_to_num(nan=0, posinf=0, neginf=0).max()
        is_right = (errors.isfinite() & (errors <= tolerance * (sizes + floor))).tolist()
        return {name for name, right in zip(self._parameters, is_right, strict=True) if not right}

    def _run_autograd(self, vector: Tensor) -> None:
        gradients = torch.autograd.grad(
            self._output, list(self._parameters.values()), vector, retain_graph=True, materialize_grads=True
        )
        self._expected.update(zip(self._parameters, gradients, strict=True))

    def _compare_last(self, gradients: dict[str, Gradient]) -> None:
        self._compare({name: gradient.select(self._last_example) for name, gradient in gradients.items()})

    def _compare(self, gradients: dict[str, Gradient]) -> None:
        for name in gradients.keys() & self._expected.keys():
            expected = self._expected.pop(name).to_dense().reshape(-1)
            error, size = self._measure(gradients[name], expected)
            self._results[name] = torch.stack([upcast(error), upcast(size)]).to(self._output.device)


def _largest_error(gradient: Gradient, expected: Tensor) -> tuple[Tensor, Tensor]:
    size = absmax(expected)
    errors = [absmax(tile.view(-1).sub_(expected[span])) for _, span, tile in gradient.tiles(expected)]
    if not errors:  # the form leaves out tiles of zeros
        return size, size
    return errors[0] if len(errors) == 1 else torch.stack(errors).amax(), size


def _largest_error_where_finite(gradient: Gradient, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Like `_largest_error`, without the elements that are NaN both ways or overflow in autograd's dtype.

    The random vector can cause those, as at a masked position, where no real one would.
    """
    size = absmax(expected.nan_to_num(nan=0, posinf=0, neginf=0))
    errors = []
    for _, span, tile in gradient.tiles(expected):
        found = tile.view(-1)
        is_ignored = expected[span].isinf() | (expected[span].isnan() & ~found.isfinite())
        errors.append(absmax((found - expected[span]).masked_fill_(is_ignored, 0)))
    return torch.stack(errors).amax() if errors else size, size


def _random_like(output: Tensor) -> Tensor:
    """Random signs, which are quick to draw over a vocabulary. Their sizes vary, so sums do not cancel."""
    generator = keyed_generator(output.device, 0)
    sizes = torch.empty_like(output[:, :1]).uniform_(0.5, 1.5, generator=generator)
    return signs_like(output, generator).mul_(sizes)


def _usage_signatures(plan: Plan, parameters: Mapping[str, Tensor]) -> dict[str, Hashable]:
    """For each parameter of the fast path, a value that is equal for parameters used in the same way.

    The parameters are in the order in which the backward pass finishes them. One that has a hook, or whose
    operation has one, is unlike any other, so its signature is its name.
    """
    uses_by_name: dict[str, list[Hashable]] = {}
    hooked = {name for name, parameter in parameters.items() if has_gradient_hooks(parameter)}
    for site in plan.sites:
        node = site.use.node
        if has_node_hooks(node):
            hooked |= site.sources
        for name in sorted(site.sources - plan.general):
            uses = uses_by_name.pop(name, [])  # which moves the parameter to the end
            uses.append((op_name(node), site.use.slot, shape_of((node, 0)), site.direct, site.transposed))
            uses_by_name[name] = uses

    return {
        name: name if name in hooked else (parameters[name].shape, *uses)
        for name, uses in uses_by_name.items()
    }


def _choose_parameters(
    signatures: Mapping[str, Hashable], parameters: Mapping[str, Tensor], near: int, single_example: bool
) -> list[str]:
    """The parameters to check.

    They are the ``near`` elements nearest the output, the parameters with hooks, one for each signature, the
    small ones and the deepest. The last two show whatever mixes the examples on the way to them. With a
    single example no gradient can go to the wrong one, so the search stops early in a large model.
    """
    total_elements = sum(parameters[name].numel() for name in signatures)
    search_depth = max(total_elements // 16, _CHECKED_AFTER_A_FAILURE) if single_example else total_elements

    chosen = []
    seen_signatures = set()
    depth = 0  # the elements of the parameters that are nearer the output
    for name, signature in signatures.items():
        size = parameters[name].numel()
        has_hooks = signature == name
        is_telling = signature not in seen_signatures or size <= _SMALL or depth + size == total_elements
        if depth + size <= near or has_hooks or (is_telling and depth <= search_depth):
            chosen.append(name)
            seen_signatures.add(signature)
        depth += size
    return chosen
