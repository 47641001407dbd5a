"""Per-example second derivatives, for the estimators and closed forms that need the model's Hessian.

`units` stores one diagonal for each example compactly, `derivatives` computes the second derivatives, and
`custom` checks that a model's own autograd functions have them.
"""
