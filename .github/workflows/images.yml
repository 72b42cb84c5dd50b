name: Images

on:
  push:
    branches: [main]
  pull_request:
    paths: [.dockerignore, .github/workflows/images.yml, constraints.txt, "docker/**", pyproject.toml]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: images-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        flavor: [cpu, vllm, sglang]
    env:
      FLAVOR: ${{ matrix.flavor }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Make room for a CUDA image
        if: matrix.flavor != 'cpu'
        run: sudo rm -rf /opt/hostedtoolcache /usr/local/.ghcup /usr/local/lib/android /usr/share/dotnet /usr/share/swift
      - run: docker build --file docker/Dockerfile --build-arg "FLAVOR=$FLAVOR" --tag lockstep .
      - name: Train a step in it, on the CPU
        run: docker run --rm --shm-size 4g lockstep python -m trainer.doctor embedded/step
      - name: Find its engine
        if: matrix.flavor != 'cpu'
        run: >-
          docker run --rm lockstep python -m trainer.doctor "$FLAVOR/version"
          "--$FLAVOR-python" "/opt/engines/$FLAVOR/bin/python"
