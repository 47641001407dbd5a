"""The energetic information of Thomas et al., "Energetic Natural Gradient Descent" (ICML 2016).

For a distance ``d`` between outcomes, and independent outcomes ``y`` and ``y'`` with the scores ``s``,

    E = -E[d(y, y') s(y) s(y')^T].

A small step ``v`` moves the distribution by the squared energy distance ``v^T E v`` (appendix B), as it
moves it by the KL divergence ``v^T F v / 2`` for the Fisher information ``F``. A distance is summed over
independent positions, and so then is ``E``.

`distances` has the distances, and `information` picks the formula for a family and a distance.
"""
