name: GPU smoke run

# No pull request trigger: it would run a stranger's code on the self-hosted runner.
on:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  smoke:
    runs-on: [self-hosted, linux, "${{ vars.GPU_RUNNER_LABEL || 'gpu' }}"]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: nvidia-smi
      - run: scripts/setup
      - name: Run scripts/gpu_smoke
        env:
          # Repository variables: the interpreters that scripts/install_engine printed on the runner.
          VLLM_PYTHON: ${{ vars.VLLM_PYTHON }}
          SGLANG_PYTHON: ${{ vars.SGLANG_PYTHON }}
        run: >-
          scripts/gpu_smoke --device cuda
          ${VLLM_PYTHON:+--vllm-python "$VLLM_PYTHON"}
          ${SGLANG_PYTHON:+--sglang-python "$SGLANG_PYTHON"}
