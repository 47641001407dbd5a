"""Read the user's examples from files, folders or Python iterables, as a stream of checked records.

`opening.open_data` is the entry point, and chooses a reader:

- `texts` reads lines of text and structured records, which come from `lines` (text files), `json_files`,
  `arrow_files`, `hub` or `iterables`. `tables` reads CSV and TSV, once `headers` has found the header.
- `arrays` reads NumPy files, through `numpy_files`, and `images` reads folders of images, through `pixels`.

For data with columns, `formats` and `columns` decide which of them hold the text, the chat or the token ids.
Nothing here imports torch, so a faulty file is reported before any model is loaded.
"""
