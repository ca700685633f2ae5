# From the repository's root:
#   docker build -f docker/Dockerfile --target server -t sojourn .
#   docker build -f docker/Dockerfile --target vehicle -t sojourn-vehicle .
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS common
# PyPI's torch brings gigabytes of CUDA. This index has CPU builds for amd64 and arm64.
ARG TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cpu"
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN python3 -m venv /opt/venv \
    && pip install "pip>=25.1" \
    && pip install --no-deps ${TORCH_SOURCE} "torch==2.13.0+cpu" \
    && install -d -m 1777 /run/sojourn
WORKDIR /source
COPY pyproject.toml README.md ./
RUN pip install --group vehicle
COPY sojourn sojourn

# Vehicles and helpers: neither SUMO nor Ray.
FROM common AS vehicle
RUN pip install --no-deps .
WORKDIR /tmp
USER 10001:10001

FROM common AS server
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        libx11-6 libxext6 libxrender1 libgl1 libatomic1 libexpat1 \
    && rm -rf /var/lib/apt/lists/* \
    && pip install .
WORKDIR /tmp
USER 10001:10001
