"""The inequalities of Soen and Sun, by subject. `infometric.bounds` exports them and defines the letters."""
