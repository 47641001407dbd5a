"""Schedules: which examples get which backward passes, and when.

A fixed estimator has a trivial schedule (`base`). The other files make up `Adaptive`; start at `adaptive`.
"""
