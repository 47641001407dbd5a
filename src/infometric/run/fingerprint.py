"""Take the fingerprint of a running model, wherever its weights are kept."""

from infometric.core.fingerprint import Fingerprint, fingerprint_of, strided_sample
from infometric.engine.engine import Engine
from infometric.run.identity import resident_parameters
from infometric.run.weights.on_demand import WeightLoader


def model_fingerprint(engine: Engine, remote: WeightLoader | None) -> Fingerprint:
    """The fingerprint of all parameters, selected or not. All ranks must call this together."""
    model = engine.runner.model
    weights = dict(resident_parameters(model, has_placeholders=remote is not None))
    if remote is not None:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        for placeholder, values in remote.stored_weights():
            if id(placeholder) in names:  # and not a buffer
                weights[names[id(placeholder)]] = strided_sample(values).clone()
    return fingerprint_of(weights)
