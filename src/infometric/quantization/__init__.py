"""Quantize a language model by its Fisher information.

Changing the weights by ``d`` moves the model's predictions by a KL divergence of about ``d^T F d / 2``. So
the Fisher ``F`` says which type each tensor should have, and how rounding errors can be made to cancel.

- ``api``, ``arguments`` and ``request``: `infometric.quantize`, and the checks on its arguments.
- ``calibration``, ``calibration_data`` and ``saved_fisher``: the Fisher on the calibration text.
- ``pricing`` and ``allocation``: each type's predicted KL, and the choice of types.
- ``factors``, ``damping``, ``factor_steps`` and ``resuming``: Kronecker factors, a group of layers at a time.
- ``grid``, ``sweep`` and ``rounding``: rounding with error feedback.
- ``measurement`` and ``substitution``: the real KL, on held-out text.
- ``formats``: all that depends on the file format. Each format's ``pipeline`` has the steps in order.
- ``result`` and ``report``: what the caller gets, and the HTML page.
"""
