"""`infometric quantize` against llama.cpp's own recipes, auto-round, GPTQ and an earlier release."""
