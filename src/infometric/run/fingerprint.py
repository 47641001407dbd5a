"""Take the fingerprint of a running model, wherever its weights are kept."""

from torch import Tensor

from infometric.core.fingerprint import Fingerprint, fingerprint_of, strided_sample
from infometric.engine.engine import Engine
from infometric.run.identity import resident_parameters
from infometric.run.weights.on_demand import WeightLoader

_REPLACED_BY_PEFT = ".original_module."


def model_fingerprint(engine: Engine, remote: WeightLoader | None) -> Fingerprint:
    """The fingerprint of the parameters, selected or not. All ranks must call this together.

    Those that are known to be unused are left out, since they may be drawn afresh at each loading: a pooler
    that a checkpoint lacks, or the head that an adapter has replaced by its own.
    """
    model = engine.runner.model
    weights: dict[str, Tensor] = dict(resident_parameters(model, has_placeholders=remote is not None))
    if remote is not None:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        for placeholder, values in remote.stored_weights():
            if id(placeholder) in names:  # and not a buffer
                weights[names[id(placeholder)]] = strided_sample(values).clone()

    unused = {name for name in engine.parameters if not engine.paths[name]}
    unused.update(name for name in weights if _REPLACED_BY_PEFT in name)
    return fingerprint_of({name: weight for name, weight in weights.items() if name not in unused})
