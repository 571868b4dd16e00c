# Examines every architecture of the newest transformers and peft, which takes too long for every change.
name: Models

on:
  schedule:
    - cron: "41 3 * * 3"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  models:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make install
      - run: .venv/bin/python -m pip install --upgrade transformers peft
      - run: make test-models
      - run: git diff docs/models.md
