"""`Metric`, the result of a run, with its linear algebra, its error bars and its file format.

Nothing here depends on a model or on data. base.py has the interface, block_diagonal.py the structures that
are stored, and implicit.py the matrix-free one.
"""
