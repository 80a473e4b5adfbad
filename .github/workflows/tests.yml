name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # Mondays. MLX and the hosts change even when this project does not.
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  macos:
    name: Metal and NEON, with Apple's compilers
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make setup
      - name: Metal is the active backend, and the native primitive was built
        shell: bash
        run: |
          .venv/bin/mlx-commit doctor
          .venv/bin/mlx-commit doctor --json |
            jq --exit-status '.active_backend == "metal" and .native.mode == "lazy"'
      - name: The main job runs on Metal
        env:
          MLX_COMMIT_BACKEND: metal # A forced backend raises where it would fall back.
        run: make demo
      - run: make test
      - name: The benchmark's answers are right (a virtual GPU's times mean nothing)
        run: .venv/bin/mlx-commit bench --backend metal --seconds 0.5

  # The Makefile pins MLX. A user gets the newest one that has a wheel for their macOS.
  install:
    name: A user's install on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install .
      - name: Metal is the active backend, and the native primitive was built
        run: |
          mlx-commit doctor
          mlx-commit doctor --json |
            jq --exit-status '.active_backend == "metal" and .native.mode == "lazy"'
      - run: pip install ".[models]"
      - name: The demo runs on Metal
        env:
          MLX_COMMIT_BACKEND: metal
        run: |
          mlx-commit fill "The capital [MASK] France is [MASK]."
          python examples/demo.py

  newest-hosts:
    name: The newest MLX, mlx-lm, mlx-vlm and mlx-audio
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: macos-26
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --editable ".[models,test]"
      - run: pip list
      - run: mlx-commit doctor
      - name: Every part of the hosts can still be patched
        run: |
          python -c '
          import sys, mlx_commit
          sys.exit(mlx_commit.patch("mlx_lm", "mlx_vlm").skipped or None)'
      - if: ${{ !cancelled() }}
        run: python -m pytest tests/integrations

  linux:
    name: Native CPU, simulated Metal and compiled CUDA
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - run: bash .ci/run
