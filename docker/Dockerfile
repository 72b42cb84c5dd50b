# From the repository's root:
#
#   docker build --file docker/Dockerfile --build-arg FLAVOR=vllm --tag lockstep:vllm .
#
# FLAVOR is vllm, sglang or cpu. See docs/how-to/docker.md.
ARG FLAVOR=vllm
# Replaces the flavor's own base. It needs apt, and a python3 of 3.11 or 3.12 (3.12 for vllm).
ARG BASE_IMAGE=""

FROM ${BASE_IMAGE:-debian:bookworm-20261020-slim} AS cpu

# The devel image, because the engines compile kernels when they start.
FROM ${BASE_IMAGE:-nvidia/cuda:13.0.3-devel-ubuntu24.04} AS vllm

FROM vllm AS sglang

FROM ${FLAVOR}
ARG FLAVOR
ARG PIP_NO_CACHE_DIR=1

# Triton and torch.compile need g++ and Python's headers, NCCL needs ibverbs for InfiniBand, and KubeRay's probes wget.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates g++ ibverbs-providers libnuma1 python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/lockstep

# An engine pins its own torch, so it gets its own environment.
COPY docker/engines docker/engines
RUN if [ "$FLAVOR" != cpu ]; then \
        python3 -m venv "/opt/engines/$FLAVOR" \
        && "/opt/engines/$FLAVOR/bin/python" -m pip install --requirement "docker/engines/$FLAVOR.txt"; \
    fi

# Without these wheels FlashInfer downloads and compiles kernels at each cold start. They are on its own index, and its
# command picks those that match its version and torch's CUDA.
ARG FLASHINFER_OPTIONS=""
RUN if [ "$FLAVOR" != cpu ]; then \
        "/opt/engines/$FLAVOR/bin/python" -m flashinfer download-kernels $FLASHINFER_OPTIONS; \
    fi

# The trainer's dependencies come before its source, so that an edit does not install them again.
# setuptools needs the licence, the version in trainer/__init__.py, and a README.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY LICENSE pyproject.toml constraints.txt ./
COPY docker/constraints.txt docker/
COPY trainer/__init__.py trainer/
RUN python3 -m venv /opt/venv \
    && if [ "$FLAVOR" = cpu ]; then \
        /opt/venv/bin/python -m pip install --constraint constraints.txt --no-deps \
            --index-url "$TORCH_INDEX" torch; \
    fi \
    && touch README.md \
    && /opt/venv/bin/python -m pip install --constraint constraints.txt --constraint docker/constraints.txt \
        ".[openai]" "ray[default]" \
    && rm -r build

COPY . .
# Without ray_bootstrap_config.yaml, Ray asks cloud metadata addresses where it runs, even with usage statistics off.
RUN /opt/venv/bin/python -m pip install --no-deps --editable . \
    && useradd --create-home --uid 10001 --user-group lockstep \
    && echo '{}' >/home/lockstep/ray_bootstrap_config.yaml

ENV HOME=/home/lockstep \
    PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0
USER 10001:10001
WORKDIR /home/lockstep
ENTRYPOINT []
CMD ["python", "-m", "trainer.main_ppo_sync", "--help"]
