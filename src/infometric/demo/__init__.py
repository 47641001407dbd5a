"""The experiment behind ``infometric demo``: a small CNN on digits, and each estimator's real error on it."""
