"""Per-example gradients ``J^T z``, from a batch and vectors ``z`` in the model's output space.

``J`` is the Jacobian of one example's output with respect to the parameters.

The engine knows no statistics. It reads autograd's graph, because that holds every use of every parameter,
while hooks on modules miss tied weights, ``F.linear`` and class tokens. The modules follow one batch:

1. `engine` is the interface. An `Evaluation` is one batch after its forward pass.
2. `ownership` finds which example each row of each activation belongs to.
3. `plan` and `sites` find the *sites*: the operations that apply one parameter to all the examples, and have
   a rule in `rules`. `operations` is the table that says what is known about each operation.
4. `backward` runs autograd to the sites' outputs only. Each rule turns ``grad_output`` into one of the
   compact forms of `gradients`. This is the *fast path*.
5. A parameter with a use that has no rule takes the *general path*: plain autograd, one example at a time.

`audit` checks the fast path against plain autograd once a run. `powers`, `norms`, `absmax`, `linear_maps`,
`rotation` and `inner_products` read and reduce the gradients for their consumers.

The letters in shapes are B examples, K directions (the vectors ``z``), T positions (such as tokens), G groups
(as in a convolution), N rows, C outputs of one position, and P elements of a parameter.
"""
