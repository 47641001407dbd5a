"""``python -m infometric``, which is also how ``torchrun -m infometric`` starts the command."""

from infometric.cli import main

if __name__ == "__main__":
    main(prog_name="infometric")
