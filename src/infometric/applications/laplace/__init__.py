"""The linearised Laplace approximation: how sure a trained model is of each prediction.

The posterior over the weights is normal, around the trained ones, with the precision ``N G + prior Id``. Here
``G`` is the Fisher, a mean over N examples. The model is linearised in its weights (Immer, Korzepa and Bauer,
2021), so with ``J`` the Jacobian of an example's output, that output has the covariance

    J (N G + prior Id)^-1 J^T.

`linearised` computes that, `fitting` chooses the prior, and `posterior` is what the user gets.
"""
