"""Quantize a language model, with each tensor's type chosen by the Fisher information.

Changing the weights by ``d`` moves the model's predictions by a KL divergence of about ``d^T F d / 2``. So
the Fisher ``F`` predicts what each way of rounding a tensor costs, and the types can be chosen to give the
least KL for a file's size.

- ``api``, ``arguments`` and ``request``: `infometric.quantize`, and the checks on its arguments.
- ``calibration``, ``calibration_data`` and ``saved_fisher``: the Fisher on the calibration text.
- ``allocation``: the choice of types, from each candidate's size and predicted KL.
- ``formats``: all that depends on the file format, which includes the rounding itself.
- ``result`` and ``report``: what the caller gets, and the HTML page.
"""
