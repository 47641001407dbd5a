"""Find which example each element of each tensor in autograd's graph belongs to.

Autograd sums a weight's gradient over all the rows of its input. To sum over each example's rows separately,
the engine must know each row's *owner*: the one example whose output that row affects. Sizes cannot tell. In
a ``(4, 4, 8)`` tensor the examples may lie along dimension 0 or 1, and after ``x.flatten(0, 1)[chosen]`` they
follow no pattern at all.

In the model's output the examples are along dimension 0. From there, ownership is propagated backward through
each operation, as gradients are. For B = 2 examples of T = 3 tokens:

    x                        # (3, 2, 8)   RegularAxis(dim=1, run_length=1)   0 1
    y = x.transpose(0, 1)    # (2, 3, 8)   RegularAxis(dim=0, run_length=1)   0 1
    z = y.reshape(6, 8)      # (6, 8)      RegularAxis(dim=0, run_length=3)   0 0 0 1 1 1
    h = z @ weight           # (6, 5)      the same, and ``weight`` is NoAxis.SHARED
    out = h.view(2, 3, 5)    # (2, 3, 5)   RegularAxis(dim=0, run_length=1)   start here, and read upward

`owners` has these types. `axes` propagates them through the operations that leave rows in place, and `moves`
through those that select or reorder rows, with the saved `indices`. `measure` handles any other operation by
experiment. The walk over the graph is in `infometric.engine.plan`.
"""
