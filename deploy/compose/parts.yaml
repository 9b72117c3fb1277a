# Patterns that the other files extend. This file does not run by itself.
services:
  warmroute:
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: router}
    environment:
      WARMROUTE_REDIS: redis://redis:6379
      WARMROUTE_CLUSTER_SECRET: ${WARMROUTE_CLUSTER_SECRET:?put a random string in .env, such as the output of openssl rand -hex 32}
      WARMROUTE_LOG_FORMAT: ${WARMROUTE_LOG_FORMAT:-plain}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["models:/home/warmroute/.cache/huggingface"]
    depends_on:
      redis: {condition: service_healthy}
    healthcheck: {interval: 5s, timeout: 5s, start_period: 30m}
    stop_grace_period: 150s # Draining takes up to 120 s.
    restart: unless-stopped

  # Each sets WARMROUTE_HOST to its own service's name, which is where the router calls it.
  any-worker:
    extends: warmroute
    command: [worker, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment:
      WARMROUTE_PORT: "50100"
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client as h, os; c = h.HTTPConnection(os.environ['WARMROUTE_HOST'], os.environ['WARMROUTE_PORT'], 3);
          c.request('GET', '/health'); assert c.getresponse().status == 200

  gpu-worker:
    extends: any-worker
    build: {target: worker}
    environment:
      WARMROUTE_DEVICE: cuda

  cpu-worker:
    extends: any-worker
    build: {target: worker}
    environment:
      WARMROUTE_DEVICE: cpu
      # Workers that share a machine must not each take it for their own.
      WARMROUTE_KV_CACHE_TOKENS: ${KV_CACHE_TOKENS:-16384}
      OMP_NUM_THREADS: ${THREADS_PER_WORKER:-1}

  vllm:
    image: vllm/vllm-openai:${VLLM_TAG:-v0.32.0}
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --port=8000
      - --enable-prefix-caching
      - --enable-prompt-tokens-details
      - '--kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}'
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      VLLM_NO_USAGE_STATS: "1"
    volumes: ["vllm-models:/root/.cache/huggingface"]
    shm_size: 8gb
    healthcheck:
      test: [CMD, python3, -c, "import sys, urllib.request as r; r.urlopen(sys.argv[1])", "http://127.0.0.1:8000/health"]
      interval: 5s
      start_period: 30m
    restart: unless-stopped
