"""Save a run's sums now and then, and resume from them.

Each sweep (one pass over the data) of each rank has a file of its own, so ranks need not agree on when to
save. A resumed run must show that it is the same run, in four ways:

- The weights and the options are compared by value (`infometric.run.identity`).
- The batches that the file covers are read again, and their digest is compared (`cursor`).
- What the user's functions give for each of those batches, such as weights, is compared (`example_values`).
- One or two of them go through the model again, and a summary of the results is compared (`sketch`).

`manager` is the way in. `format1` handles files that hold no sketch.
"""
