# A Hugging Face name, or a folder under /models, where modelCache.existingClaim is mounted.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Names for requests to use, in place of the model's.
servedModelNames: []
# plain or json.
logFormat: json
# How long running requests may take after a pod is told to stop. Grace periods are 30 s longer.
drainSeconds: 120
# A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes one. It puts the links from routers to workers
# behind TLS. The certificate may have any name. Pods read it once, so restart them when it is renewed.
clusterTlsSecret: ""

# No images are published: build the two targets of deploy/Dockerfile and push them to your registry.
images:
  router: warmroute-router:0.1.0
  worker: warmroute-worker:0.1.0
  vllm: vllm/vllm-openai:v0.32.0
  redis: redis:7.2-alpine
  pullPolicy: IfNotPresent
  pullSecrets: []

secrets:
  # A Secret of your own, with the keys cluster-secret, api-keys (may be empty), redis-password or redis-url, and
  # optionally hf-token and vllm-api-key. Without one the chart makes it, and keeps its random values over upgrades.
  # redis-password must be letters, digits, - and _. Pods read a Secret once, so restart them when yours changes.
  existingSecret: ""
  # Each is [GROUP/][NAME=]KEY. Without any, everyone who can reach a router is admitted.
  apiKeys: []
  hfToken: ""
  # The --api-key of a vLLM Deployment that already runs.
  vllmApiKey: ""

router:
  replicas: 2
  # Processes in each router, each of which can use a core. Raise the resources below to match.
  processes: 1
  # How many routers a node drain may take at once.
  maxUnavailable: 1
  serviceType: ClusterIP
  # A kubernetes.io/tls Secret, for HTTP and gRPC.
  tlsSecret: ""
  # Write one usage record per request to standard output. Logs go to standard error.
  usageLog: false
  extraArgs: []
  extraEnv: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []

workers:
  # torch, vllm, or none for routers and Redis alone, in front of a vLLM Deployment that already runs.
  engine: torch
  replicas: 2
  # For torch: cuda takes one GPU for each worker, and cpu none.
  device: cuda
  gpuResource: nvidia.com/gpu
  sharedMemory: 8Gi
  # How long downloading and loading the model may take.
  startupSeconds: 1800
  # For `warmroute worker`, which on vLLM is the bridge.
  extraArgs: []
  extraEnv: []
  # For the container that holds the model. The chart adds the GPUs, unless the limits here name them.
  resources:
    requests: {cpu: "2", memory: 8Gi}
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

vllm:
  # Also the number of GPUs in each pod. For data or pipeline parallelism, raise that in workers.resources.limits.
  tensorParallelSize: 1
  # Where vLLM listens in its pod. With engine none, give the ports that your Deployment uses.
  port: 8000
  eventsPort: 5557
  replayPort: 5657
  extraArgs: []
  extraEnv: []
  bridgeResources:
    requests: {cpu: 500m, memory: 512Mi}

modelCache:
  # A ReadWriteMany claim that keeps downloads between pods. Without one, each pod downloads into an emptyDir.
  existingClaim: ""

redis:
  bundled: true
  # With bundled: false. It goes into the Secret, since it may hold a password. Sentinels are written as
  # redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/NAME.
  url: ""
  # The index takes up to 80 bytes for each cached block.
  maxMemory: 1gb
  resources:
    requests: {cpu: 500m, memory: 1280Mi}

networkPolicy:
  enabled: true
  # Peers that may call the routers, Prometheus included. Empty admits everyone.
  routerClients: []

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
