name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.12", pymc: "pymc==6.3.*" }
          - { python: "3.13", pymc: "pymc" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: echo "${{ matrix.pymc }}" > "$RUNNER_TEMP/constraints.txt"
      - run: PIP_CONSTRAINT="$RUNNER_TEMP/constraints.txt" bash .ci/run
