name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  job:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        script: [lint.sh, cpu.sh, cuda.sh --simulated --quick, xla.sh, models.sh, package.sh, docs.sh, example.sh, example.sh xla]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash ci/${{ matrix.script }}

  versions:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
        torch: ["2.9.0", "2.11.0", "2.13.0", "newest"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: bash ci/versions.sh ${{ matrix.python }} ${{ matrix.torch }}

  # Set the repository variable CUDA_RUNNER to the label of a runner that has a GPU.
  cuda:
    if: github.event_name == 'push' && vars.CUDA_RUNNER != ''
    runs-on: ${{ vars.CUDA_RUNNER }}
    steps:
      - uses: actions/checkout@v4
      - run: bash ci/cuda.sh

  # Set the repository variable TORCH_NIGHTLY_INDEX to PyTorch's index of nightly CPU builds.
  nightly:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    env:
      TORCH_NIGHTLY_INDEX: ${{ vars.TORCH_NIGHTLY_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: bash ci/versions.sh 3.13 nightly --full
