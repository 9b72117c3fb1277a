# Redis, a router, and two workers on the CPU.
name: warmroute
include: [common.yaml]

services:
  worker-0:
    extends: {file: parts.yaml, service: cpu-worker}
    environment: {WARMROUTE_NAME: worker-0, WARMROUTE_HOST: worker-0}

  worker-1:
    extends: {file: parts.yaml, service: cpu-worker}
    environment: {WARMROUTE_NAME: worker-1, WARMROUTE_HOST: worker-1}
