"""The exact natural gradient: a damped solve with the metric, within a trust region. See `method`."""
