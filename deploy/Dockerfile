# Build from the repository's root:
#   docker build -f deploy/Dockerfile --target router -t warmroute-router:0.1.0 .
#   docker build -f deploy/Dockerfile --target worker -t warmroute-worker:0.1.0 .

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1 HF_HUB_DISABLE_TELEMETRY=1
# A volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --create-home warmroute \
    && install -d -o warmroute -g warmroute /home/warmroute/.cache /home/warmroute/.cache/huggingface
WORKDIR /src
COPY constraints.txt deploy/router-requirements.txt ./
RUN pip install --constraint constraints.txt --requirement router-requirements.txt
COPY LICENSE README.md pyproject.toml ./
COPY host host
COPY index index
COPY proto proto
COPY router router
COPY servers servers
COPY warmroute warmroute
COPY workers workers
ENTRYPOINT ["warmroute"]

# Routers, vLLM bridges and simulated workers: no torch and no Ray.
FROM base AS router
RUN pip install --no-deps .
USER 10001:10001
WORKDIR /home/warmroute

# Every command. The torch wheel brings its CUDA libraries, so the host gives only the driver.
FROM base AS worker
# GKE's device plugin mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
# torch compiles some GPU kernels when they are first used.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint constraints.txt .
USER 10001:10001
WORKDIR /home/warmroute
