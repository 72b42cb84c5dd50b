name: Slow tests

on:
  workflow_dispatch:
  schedule:
    - cron: "43 2 * * 6"

permissions:
  contents: read

concurrency:
  group: slow-${{ github.ref }}

env:
  # vLLM's CPU environment pins a +cpu build of torch, which is on PyTorch's own index.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
  PIP_NO_CACHE_DIR: "1"

jobs:
  without-servers:
    name: ${{ matrix.part }}
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        # tests/command/test_workflows.py checks that each test file is in exactly one part.
        include:
          - part: recipes
            paths: tests/command/test_real_model.py
          - part: faults
            paths: tests/command/test_faults.py tests/command/test_cluster.py tests/endurance
          - part: command
            paths: >-
              tests/command
              --ignore=tests/command/test_real_model.py
              --ignore=tests/command/test_faults.py
              --ignore=tests/command/test_cluster.py
          - part: workers
            paths: tests/workers tests/rehearsal
          - part: others
            paths: >-
              tests
              --ignore=tests/command
              --ignore=tests/endurance
              --ignore=tests/workers
              --ignore=tests/rehearsal
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Let the tests make namespaces
        run: |
          sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
          sudo apt-get update --quiet
          sudo apt-get install --quiet --yes --no-install-recommends bubblewrap iproute2 strace
      - run: scripts/test -m "slow and not engine" --durations 20 ${{ matrix.paths }}

  servers:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        keyword: [sglang, not sglang]
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Make room for the engines
        run: sudo rm -rf /usr/local/.ghcup /usr/local/lib/android /usr/share/dotnet /usr/share/swift
      - run: scripts/install_engine vllm --cpu && scripts/install_engine sglang --cpu
      # One test at a time, to leave its servers all the memory.
      - run: scripts/test --engines -m "slow and engine" -k "${{ matrix.keyword }}" --durations 20 --numprocesses 0
