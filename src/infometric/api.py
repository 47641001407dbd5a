"""The entry points: check the arguments, and start a run."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from infometric.core.errors import ArgumentError, check_choice, check_count
from infometric.core.provenance import ErrorMode
from infometric.engine.engine import Engine
from infometric.engine.outputs import Forward
from infometric.estimators.base import Estimator
from infometric.estimators.factored import Probe
from infometric.geometry.exponential import ExponentialFamily
from infometric.geometry.lookup import as_family
from infometric.run.source import as_source
from infometric.run.sweep import Run
from infometric.structures.lookup import STRUCTURES
from infometric.structures.metric import Metric


def fisher(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    *,
    structure: str = "diagonal",
    estimator: Estimator = Probe(passes=2),
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    error: ErrorMode = "dataset",
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Metric:
    """The Fisher information of a model's parameters, with error bars.

        F = (1/B) sum over examples x of J(x)^T I(h(x)) J(x)

    Here ``h`` is the model's output, ``J`` its Jacobian, and ``I`` the Fisher information of the output
    distribution. The model is evaluated in eval mode, and left as it was.

    Args:
        model: Any module whose examples do not interact.
        data: An iterable of batches, or a whole tensor, mapping or Dataset. A tensor batch goes to
            ``model(batch)``, a tuple to ``model(batch[0])``, and a mapping to ``model(**batch)`` without
            its labels. Axis 0 of the output, or of its ``.logits``, is the examples.
        family: What the output means: ``"categorical"``, ``"bernoulli"``, ``"poisson"``, ``"gaussian"``,
            or an object of `infometric.families`.
        structure: The part or approximation of the matrix to keep.
        estimator: How to spend backward passes.
        params: Names or glob patterns. By default, all parameters that require a gradient.
        forward: ``forward(model, batch)`` returns the output, or ``(output, mask)`` with a mask of the
            positions that count.
        error: What the error bars measure. ``"dataset"`` is the distance from the exact matrix of these
            inputs; ``"population"`` adds the noise from having only these inputs; None skips them.
        seed: The seed of the draws.
        batch_size: How to cut a whole tensor, mapping or Dataset; 32 by default.
        progress: Whether to show a bar. By default it appears on long runs in a terminal.

    Example:
        >>> import torch, infometric as im
        >>> model = torch.nn.Linear(2, 1)
        >>> info = im.fisher(model, torch.tensor([[1.0, 2.0], [3.0, 0.0]]), "gaussian")
        >>> info.diagonal()["weight"], info.relative_error
        (tensor([[5., 2.]]), 0.0)
    """
    family = as_family(family)
    check_choice("structure", structure, STRUCTURES)
    check_choice("error", error, ("dataset", "population", None))
    check_count("seed", seed, least=0)
    if not isinstance(estimator, Estimator):
        raise ArgumentError(f"{estimator!r} is not an estimator.\nUse one such as im.Probe() or im.Exact().")
    if not (forward is None or callable(forward)):
        raise ArgumentError(f"forward must be a function of the model and a batch, not {forward!r}.")
    engine = Engine(model, family, params, forward)
    run = Run(engine, as_source(data, batch_size), family, estimator, error, int(seed), progress)
    return STRUCTURES[structure](run)
