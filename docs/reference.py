"""Build the API reference from the docstrings. Run: python docs/reference.py FOLDER."""

import sys
from pathlib import Path

import pdoc

import infometric

if __name__ == "__main__":
    # The public names load on first use, and pdoc looks only at what is there already.
    vars(infometric).update({name: getattr(infometric, name) for name in ["__all__", *infometric.__all__]})
    folder = Path(sys.argv[1])
    pdoc.render.configure(docformat="google")
    pdoc.pdoc("infometric", output_directory=folder)
    print(f"Open {folder / 'index.html'}")
