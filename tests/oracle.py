"""The Fisher information by brute force. It is slow, obvious, and shares no code with the library."""

import copy

import torch


def jacobian(output, parameters):
    """``(*output.shape, P)``, one backward pass per entry."""
    rows = []
    for entry in output.reshape(-1):
        parts = torch.autograd.grad(entry, parameters, retain_graph=True, materialize_grads=True)
        rows.append(torch.cat([part.to_dense().reshape(-1) for part in parts]))
    return torch.stack(rows).reshape(*output.shape, -1)


def categorical(logits, parameters):
    """Every label of every position, weighed by its probability."""
    log_probs = logits.log_softmax(-1).reshape(-1)
    log_probs = log_probs[log_probs.isfinite()]
    scores = jacobian(log_probs, parameters)
    return scores.T @ (log_probs.detach().exp()[:, None] * scores)


def gaussian(means, parameters):
    rows = jacobian(means.reshape(-1), parameters)
    return rows.T @ rows


def contributions(model, examples, information=categorical, call=lambda model, x: model(x), names=None):
    """Each example's ``(P, P)`` matrix, from a float64 copy of the model run on it alone."""
    model = copy.deepcopy(model).double().eval()
    named = dict(model.named_parameters())
    parameters = [
        named[name].requires_grad_() for name in names or named if names or named[name].requires_grad
    ]
    if isinstance(examples, torch.Tensor):
        examples = (examples.double() if examples.is_floating_point() else examples).split(1)
    return torch.stack([information(call(model, example), parameters) for example in examples])


def fisher(model, examples, *args, **kwargs):
    return contributions(model, examples, *args, **kwargs).mean(0)


def flat(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors.values()]).double()


def distance(found, expected):
    return float((found.double() - expected).norm() / expected.norm())
