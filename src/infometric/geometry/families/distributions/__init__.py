"""Any ``torch.distributions`` object as a `Family`: the distribution that a model's output describes.

The rest of the library works on one tensor of outputs, which it masks, splits and joins. So:

1. `flatten` turns a distribution into a row of parameters for each index of its ``batch_shape``, and a `spec`
   that builds the distribution again from any such rows.
2. `flat_families` picks how to get the Fisher information of the rows: from `closed_forms`, or as an
   expectation over `outcomes`, which `factor_builder` turns into a `Factor`.
3. `support` and `validation` refuse the distributions for which that would give a wrong answer.

`family` has the public class that ties these together.
"""
