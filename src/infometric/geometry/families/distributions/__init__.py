"""Any ``torch.distributions`` object as a family.

The rest of the library works on one tensor of outputs, which it masks, splits and joins. So:

1. `flatten` turns a distribution into a row of parameters for each position, and a `spec` that builds the
   distribution again from any such rows.
2. `flat_families` picks how to get the Fisher information of the rows: from `closed_forms`, or as an
   expectation over `outcomes`, which `factor_builder` turns into a factor.
3. `support` and `validation` refuse the distributions for which that would give a wrong answer.

`family` has the public class that ties these together.
"""
