"""Influence scores and output covariances by brute force, from whole Jacobians and a dense inverse."""

import torch

from tests import oracle


def trainable(model):
    return [parameter for parameter in model.eval().parameters() if parameter.requires_grad]


def inverse(matrix, damping):
    return torch.linalg.inv(matrix.double() + damping * torch.eye(len(matrix), dtype=torch.float64))


def gradients(model, losses):
    """A row for each loss."""
    return torch.stack([oracle.jacobian(loss, trainable(model)) for loss in losses]).double()


def cross_entropies(model, inputs, labels):
    """Each example's loss when it is run alone, summed over its positions."""
    for example, label in zip(inputs.split(1), labels, strict=True):
        logits = model.eval()(example)
        yield torch.nn.functional.cross_entropy(
            logits.view(label.numel(), -1), label.flatten(), reduction="sum"
        )


def covariances(model, outputs, precision_inverse):
    """For each example's outputs ``(..., C)``, their covariance ``(..., C, C)``."""
    jacobians = torch.stack([oracle.jacobian(output, trainable(model)) for output in outputs]).double()
    return jacobians @ precision_inverse @ jacobians.mT
