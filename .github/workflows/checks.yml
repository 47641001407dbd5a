name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    defaults:
      run:
        shell: bash -el {0}  # a login shell activates the environment
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Read the pinned version of torch
        id: torch
        run: echo "version=$(sed -n 's/^torch==//p' requirements-dev.txt)" >> "$GITHUB_OUTPUT"

      # On Linux, pip would install the CUDA build of torch, and the simulated GPUs need the CPU build.
      # This step also puts micromamba on PATH, with which .ci/run installs llama.cpp.
      - name: Install Python and the CPU build of torch
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: checks
          create-args: --channel conda-forge python=3.11 pytorch-cpu=${{ steps.torch.outputs.version }}
          cache-environment: true

      # conda-forge keeps the headers of torch, which the simulation needs, outside the Python package.
      - name: Run the checks
        run: PYTHON=python CPLUS_INCLUDE_PATH="$CONDA_PREFIX/include" VENV_OPTIONS=--system-site-packages .ci/run
