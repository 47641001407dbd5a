"""Output space: distributions over labels, and factors of their information matrices.

Everything here takes and returns tensors, and knows no model. `families` has the Fisher information,
`energetic` the energetic information, and `factors` the interface through which estimators use either.

A *position* is one distribution over one label: an example in classification, a token in a language
model. ``N`` counts positions and ``C`` classes, and ``event`` is the shape of one position's output.
"""
