"""The energetic information of Thomas et al., "Energetic Natural Gradient Descent" (ICML 2016).

For a distance ``d``, independent outcomes ``y`` and ``y'``, and the score ``s(y) = grad log p(y)``,

    E = -E[d(y, y') s(y) s(y')^T].

A small step ``v`` moves the distribution by the squared energy distance ``v^T E v`` (appendix B), as it
moves it by the KL divergence ``v^T F v / 2`` for the Fisher information ``F``. Where an example has several
independent outcomes, such as its tokens, the distance is the sum over them, and so is ``E``.

`distances` has the distances, and `information` picks the formula for a family and a distance.
"""
