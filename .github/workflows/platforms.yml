# The CPU kernels on each system that they support. `.ci/run` is the whole check, for x86-64 Linux.
name: Platforms

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install -e . pytest pytest-xdist hypothesis optax flatbuffers
      - name: Each kind of kernel against XLA
        run: python -m jdnn check
      - name: The kernels are in use
        run: python -c "from jdnn.kernels import llvm; assert llvm.host.current() and not llvm.unavailable()"
      - name: Values and gradients against NumPy
        run: >-
          python -m pytest -q -n auto -k "not interpret and not guard and not no_buffer"
          tests/ops tests/primitives/test_gradients.py tests/test_known_faults.py tests/kernels/test_trial.py
