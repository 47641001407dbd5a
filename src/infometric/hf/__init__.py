"""Hugging Face models: loading them, turning records into their batches, and placing them on devices.

    DataOptions.open() -> records (data/)
    loading.load_workload -> Workload: the model, with the collator that `preprocessing` chose for its head
    placement.place -> Workload.run(im.fisher, workload.batches())

A head is the model's task, one of `options.HEADS`. `text_batches` is the same preprocessing for a tokenizer
alone. Status lines go to the logger "infometric".
"""
