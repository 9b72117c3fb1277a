# Redis, a router, and one worker on each GPU: two, or more with --profile 4-gpus or --profile 8-gpus.
name: warmroute
include: [common.yaml]

services:
  worker-0:
    extends: {file: parts.yaml, service: gpu-worker}
    environment: {WARMROUTE_NAME: worker-0, WARMROUTE_HOST: worker-0}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}

  worker-1:
    extends: {file: parts.yaml, service: gpu-worker}
    environment: {WARMROUTE_NAME: worker-1, WARMROUTE_HOST: worker-1}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}

  worker-2:
    extends: {file: parts.yaml, service: gpu-worker}
    profiles: [4-gpus, 8-gpus]
    environment: {WARMROUTE_NAME: worker-2, WARMROUTE_HOST: worker-2}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["2"], capabilities: [gpu]}]}}}

  worker-3:
    extends: {file: parts.yaml, service: gpu-worker}
    profiles: [4-gpus, 8-gpus]
    environment: {WARMROUTE_NAME: worker-3, WARMROUTE_HOST: worker-3}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["3"], capabilities: [gpu]}]}}}

  worker-4:
    extends: {file: parts.yaml, service: gpu-worker}
    profiles: [8-gpus]
    environment: {WARMROUTE_NAME: worker-4, WARMROUTE_HOST: worker-4}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["4"], capabilities: [gpu]}]}}}

  worker-5:
    extends: {file: parts.yaml, service: gpu-worker}
    profiles: [8-gpus]
    environment: {WARMROUTE_NAME: worker-5, WARMROUTE_HOST: worker-5}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["5"], capabilities: [gpu]}]}}}

  worker-6:
    extends: {file: parts.yaml, service: gpu-worker}
    profiles: [8-gpus]
    environment: {WARMROUTE_NAME: worker-6, WARMROUTE_HOST: worker-6}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["6"], capabilities: [gpu]}]}}}

  worker-7:
    extends: {file: parts.yaml, service: gpu-worker}
    profiles: [8-gpus]
    environment: {WARMROUTE_NAME: worker-7, WARMROUTE_HOST: worker-7}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["7"], capabilities: [gpu]}]}}}
