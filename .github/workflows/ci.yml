name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.head_ref || github.run_id }}
  cancel-in-progress: true

env:
  # A push is compared with what main was before it, and a pull request with its base.
  DIFF_BASE: ${{ github.event.pull_request.base.sha || (!github.event.created && github.event.before) || '' }}

jobs:
  cpu:
    name: ${{ matrix.sessions }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        sessions:
          - lint
          - types
          - tests coverage
          - distributed
          - conformance
          - plugin_author
          - build
          - "'versions(oldest)'"
          - "'versions(newest)'"
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: ci/constraints.txt
      - run: pip install -c ci/constraints.txt nox
      - run: nox -s ${{ matrix.sessions }}
      - if: ${{ !cancelled() && hashFiles('reports/diff-coverage.md') != '' }}
        run: cat reports/diff-coverage.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() && hashFiles('reports/diff-coverage.md') != '' }}
        uses: actions/upload-artifact@v4
        with:
          name: coverage-cpu
          path: reports/

  accelerator:
    # Set the repository variable ACCELERATOR_RUNNERS to the labels that exist: ["gpu", "npu"].
    # Code from forks never runs on self-hosted machines.
    if: ${{ vars.ACCELERATOR_RUNNERS != '' && !github.event.pull_request.head.repo.fork }}
    name: accelerator (${{ matrix.runner }})
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.ACCELERATOR_RUNNERS || '["gpu", "npu"]') }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -c ci/constraints.txt nox
      - run: nox -s accelerator
      - if: ${{ !cancelled() && hashFiles('reports/diff-coverage.md') != '' }}
        run: cat reports/diff-coverage.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: coverage-${{ matrix.runner }}
          path: reports/
