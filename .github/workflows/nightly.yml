# Runs the self-checks and the quick tests under torch's nightly build, to learn of a break before its release.
name: nightly

on:
  workflow_dispatch:
  schedule:
    - cron: "17 14 * * *"

permissions:
  contents: read

jobs:
  torch-nightly:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the pinned versions
        run: scripts/setup
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # the simulated device needs a CPU build
          PRECISION_PLUGIN_REQUIRE_EXTENSION: "1"
      - name: Replace torch with its nightly build
        run: .venv/bin/pip install --pre --upgrade torch --index-url https://download.pytorch.org/whl/nightly/cpu
      - name: Run the self-checks
        run: .venv/bin/python scripts/install_check.py
      - name: Run the quick tests
        run: scripts/test
      - name: Make sure that they ran under a nightly build
        run: .venv/bin/python -c 'import torch; assert ".dev" in torch.__version__, torch.__version__'
