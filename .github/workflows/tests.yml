name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  macos:
    name: Metal and NEON, with Apple's compilers
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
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
        run: .venv/bin/mlx-commit bench --backend metal --seconds 0.05

  linux:
    name: Native CPU, simulated Metal and compiled CUDA
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
