# Redis, a router, and on each of two GPUs a vLLM server with its bridge.
name: warmroute
include: [common.yaml]

services:
  vllm-0:
    extends: {file: parts.yaml, service: vllm}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}

  bridge-0:
    extends: {file: parts.yaml, service: any-worker}
    environment:
      WARMROUTE_NAME: vllm-0
      WARMROUTE_HOST: bridge-0
      WARMROUTE_VLLM: http://vllm-0:8000
      WARMROUTE_VLLM_EVENTS: tcp://vllm-0:5557
      WARMROUTE_VLLM_REPLAY: tcp://vllm-0:5657
    depends_on:
      vllm-0: {condition: service_healthy}

  vllm-1:
    extends: {file: parts.yaml, service: vllm}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}

  bridge-1:
    extends: {file: parts.yaml, service: any-worker}
    environment:
      WARMROUTE_NAME: vllm-1
      WARMROUTE_HOST: bridge-1
      WARMROUTE_VLLM: http://vllm-1:8000
      WARMROUTE_VLLM_EVENTS: tcp://vllm-1:5557
      WARMROUTE_VLLM_REPLAY: tcp://vllm-1:5657
    depends_on:
      vllm-1: {condition: service_healthy}

volumes:
  vllm-models:
