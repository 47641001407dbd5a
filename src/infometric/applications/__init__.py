"""What people do with a result: merge models, prevent forgetting, allocate a budget, compare metrics."""
