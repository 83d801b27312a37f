name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch and CUDA, which take 8 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - if: github.event_name != 'schedule'
        run: .ci/run
      # New releases of other libraries break things with no change here, so look once a week.
      - if: github.event_name == 'schedule'
        run: scripts/test-newest
