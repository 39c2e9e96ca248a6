name: CI

on: [push, pull_request]

permissions:
  contents: read

defaults:
  run:
    shell: bash # with pipefail

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include: # the oldest and the newest Python of the Makefile
          - { os: ubuntu-latest, python: "3.11", workers: 4 }
          - { os: ubuntu-latest, python: "3.15", workers: 4 }
          - { os: macos-15, python: "3.15", workers: 2 } # it has 7 GB
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      UV_PYTHON: ${{ matrix.python }}
      ARGS: -n ${{ matrix.workers }} -m "not metal"
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: make setup && .venv/bin/python --version | grep -F "Python $UV_PYTHON."
      - run: bash .ci/run

  webkit: # the page in Safari's engine
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      QMLXD_TEST_BROWSER: webkit
    steps:
      - uses: actions/checkout@v7
      - run: make setup && .venv/bin/playwright install --with-deps webkit
      - run: .venv/bin/pytest tests/api/ui

  # Apple Silicon with a paravirtual GPU. It shows that results are right on Metal; its speeds are not a real Mac's.
  metal:
    runs-on: macos-15
    timeout-minutes: 45
    env:
      UV_PYTHON: "3.15"
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ env.UV_PYTHON }}
      - id: setup
        run: make setup && mkdir results
      - name: The tests on the GPU
        env:
          QMLXD_TEST_PATIENCE: 600 # Metal compiles its kernels at first use
        run: |
          .venv/bin/pytest -m metal | tee results/tests.txt
          if ! tail -n 1 results/tests.txt | grep -E '[0-9]+ passed'; then
            echo "::error::Every test was skipped: MLX has no GPU here"
            exit 1
          fi
      - name: A real Qwen3.5 through a tool loop, a restart and the benchmark
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: |
          .venv/bin/python -m tools.smoke mlx-community/Qwen3.5-0.8B-4bit --gpu --log results/qmlxd.log |
            tee results/report.md "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ always() }}
        with:
          name: metal
          path: results
