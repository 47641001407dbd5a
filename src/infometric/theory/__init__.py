"""The variance theory of Soen and Sun (NeurIPS 2021): closed forms, bounds and advice."""
