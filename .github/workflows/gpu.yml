name: GPU tests

# There is no pull_request trigger, since it would run a stranger's code on the owner's machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    # The runner needs Python 3.10 or later with venv, g++ and a driver for CUDA 13.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: scripts/test-gpu
