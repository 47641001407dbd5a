"""Running a computation: the loop over the data, checkpoints, distributed ranks and offloaded weights."""
