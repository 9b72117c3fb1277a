# What every variant includes: Redis, the router, and the `monitoring` profile.
services:
  redis:
    image: redis:7.2-alpine
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --maxmemory-policy, noeviction]
    healthcheck:
      test: [CMD, redis-cli, -h, redis, -p, "6379", ping]
      interval: 2s
    restart: unless-stopped

  router:
    extends: {file: parts.yaml, service: warmroute}
    command: [router, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment:
      WARMROUTE_HOST: 0.0.0.0
      WARMROUTE_HTTP_PORT: "8000"
      WARMROUTE_GRPC_PORT: "50051"
      WARMROUTE_API_KEY: ${WARMROUTE_API_KEY:-}
      WARMROUTE_USAGE_LOG: ${WARMROUTE_USAGE_LOG:-}
    ports:
      - ${PUBLISH_HOST:-127.0.0.1}:8000:8000
      - ${PUBLISH_HOST:-127.0.0.1}:50051:50051
    healthcheck:
      test: [CMD, python, -c, "import sys, urllib.request as r; r.urlopen(sys.argv[1])", "http://127.0.0.1:8000/ready"]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/warmroute.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ../monitoring/dashboard.json:/etc/grafana/dashboards/warmroute.json:ro
    restart: unless-stopped

volumes:
  models:
