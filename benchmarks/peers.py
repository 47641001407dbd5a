"""Other ways to a classifier's diagonal Fisher.

Each takes a model and batches, and prepares a function that returns the flat mean diagonal: the exact
one, or with ``sampled`` the one from one drawn label.

curvlinops is absent because it has no diagonal but a stochastic one from many matrix-vector products.
"""

import copy

import torch
from torch import nn


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def count(batches):
    return sum(len(inputs) for inputs, _ in batches)


def backpack(model, batches, sampled):
    from backpack import backpack, extend
    from backpack.extensions import DiagGGNExact, DiagGGNMC

    model, loss = extend(copy.deepcopy(model)), extend(nn.CrossEntropyLoss(reduction="sum"))
    extension, field = (DiagGGNMC, "diag_ggn_mc") if sampled else (DiagGGNExact, "diag_ggn_exact")

    def run():
        sums = [torch.zeros_like(p) for p in model.parameters()]
        for inputs, labels in batches:
            model.zero_grad()
            with backpack(extension()):
                loss(model(inputs), labels).backward()
            for total, p in zip(sums, model.parameters(), strict=True):
                total += getattr(p, field)
        return flat(sums) / count(batches)

    return run


def asdl(model, batches, sampled):
    import asdl

    model = copy.deepcopy(model)
    kind = asdl.FISHER_MC if sampled else asdl.FISHER_EXACT
    config = asdl.FisherConfig(kind, [asdl.SHAPE_DIAG], asdl.LOSS_CROSS_ENTROPY, data_size=count(batches))
    maker = asdl.get_fisher_maker(model, config)

    def run():
        for number, (inputs, _) in enumerate(batches):
            maker.setup_model_call(model, inputs)
            maker.forward_and_backward(accumulate=number > 0)
        layers = [module.fisher.diag for module in model.modules() if hasattr(module, "weight")]
        return flat(part for layer in layers for part in (layer.weight, layer.bias))

    return run


def nngeometry(model, batches, sampled):
    from nngeometry.metrics import FIM, FIM_MonteCarlo
    from nngeometry.object import PMatDiag

    model = copy.deepcopy(model)
    data = torch.utils.data.TensorDataset(*(torch.cat(column) for column in zip(*batches, strict=True)))
    loader = torch.utils.data.DataLoader(data, len(batches[0][0]))
    device = next(model.parameters()).device
    return lambda: (FIM_MonteCarlo if sampled else FIM)(model, loader, PMatDiag, device=device).get_diag()


def directions(logits, sampled):
    """Vectors z in logit space, ``(K, *logits.shape)``, with E[sum z z^T] the softmax Fisher."""
    probs = logits.detach().softmax(-1)
    if sampled:
        labels = torch.multinomial(probs.flatten(0, -2), 1).view(*probs.shape[:-1], 1)
        return (-probs).scatter_add_(-1, labels, torch.ones_like(labels, dtype=probs.dtype))[None]
    classes = torch.eye(probs.shape[-1], device=probs.device)
    return probs.sqrt().T[..., None] * (classes[:, None] - probs)


def vmap(model, batches, sampled, chunk=16):
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def pulled(weights, example, vector):
        return (torch.func.functional_call(model, weights, example[None])[0] * vector).sum()

    gradients = torch.func.vmap(torch.func.grad(pulled), (None, 0, 0))

    def run():
        sums = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        for inputs, _ in batches:
            with torch.no_grad():
                vectors = directions(model(inputs), sampled)
            for vector in vectors:
                for some in zip(inputs.split(chunk), vector.split(chunk), strict=True):
                    for name, gradient in gradients(weights, *some).items():
                        sums[name] += gradient.square().sum(0)
        return flat(sums.values()) / count(batches)

    return run


def loop(model, batches, sampled, call=lambda model, inputs: model(inputs)):
    parameters = list(model.parameters())

    def run():
        sums = [torch.zeros_like(p) for p in parameters]
        for inputs, _ in batches:
            for example in inputs.split(1):
                logits = call(model, example)
                for vector in directions(logits, sampled):
                    gradients = torch.autograd.grad(logits, parameters, vector, retain_graph=True)
                    for total, gradient in zip(sums, gradients, strict=True):
                        total.addcmul_(gradient, gradient)
        return flat(sums) / count(batches)

    return run


def plain(model, batches, call=lambda model, inputs: model(inputs)):
    """No Fisher: one forward and backward pass per batch, with ordinary weight gradients."""

    def run():
        for inputs, labels in batches:
            nn.functional.cross_entropy(call(model, inputs).flatten(0, -2), labels.flatten()).backward()
            model.zero_grad()

    return run


LIBRARIES = {"BackPACK": backpack, "ASDL": asdl, "NNGeometry": nngeometry}
