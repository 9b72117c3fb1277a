# Say what to serve with `servers`, `models` or both, or else with the one `model`.

# vLLM pods that already run, in groups of your naming. Each pod says which model it runs. They are not changed.
servers: {}
#  chat:
#    selector: {app: vllm-chat}   # the pods' labels
#    port: 8000                   # default: vllm.port
#    namespace: llm               # default: the release's
#    # Further fields of its entry in the config file. A vLLM without the route /kv_event_sources needs these two.
#    settings: {events: "tcp://*:5557", replay: "tcp://*:5657"}

# Models for the chart to run. Each takes `model`, `servedModelNames`, `workers`, `vllm` and `images`, which it lays
# over those below. Their vLLM pods hold nothing of warmroute's, so a new warmroute does not restart them.
models: {}
#  coder:
#    model: Qwen/Qwen3-32B
#    workers: {engine: vllm, replicas: 4}
#    vllm: {tensorParallelSize: 2}

# The config file: aliases and prices under `models`, `tenants`, and `servers` outside Kubernetes. A change reaches the
# pods within about a minute, and restarts none.
config: {}

# A Hugging Face name, or a folder under /models, where modelCache.existingClaim is mounted. If nothing says what to
# serve, it is HuggingFaceTB/SmolLM2-135M-Instruct.
model: ""
# Names for requests to use, in place of the model's.
servedModelNames: []
# plain or json.
logFormat: json
# How long running requests may take after a pod is told to stop. Grace periods are 30 s longer.
drainSeconds: 120
# A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes one. It puts the links from routers to workers
# behind TLS. The certificate may have any name. Pods read it once, so restart them when it is renewed.
clusterTlsSecret: ""

# router and worker are the two targets of deploy/Dockerfile. The release workflow puts its registry before them.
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
  # Each is [GROUP/][NAME=]KEY. Without any, everyone who can reach a router is admitted. A change reaches the
  # routers within about a minute, and restarts them only if there was or is no key.
  apiKeys: []
  hfToken: ""
  # The --api-key of the vLLM pods that already run.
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
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraVolumes: []
  extraVolumeMounts: []

# The one pod that follows the caches of `servers`, and of the vLLM pods of `models`.
mirror:
  extraArgs: []
  extraEnv: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraVolumes: []
  extraVolumeMounts: []

workers:
  # torch or vllm. With `model`, none gives a patch that adds a bridge to vLLM pods that routers cannot call.
  engine: torch
  replicas: 2
  # Leave the number of pods to an autoscaler, so that an upgrade does not reset it.
  autoscaled: false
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
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraVolumes: []
  extraVolumeMounts: []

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
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

# For every pod, such as for a cloud's workload identity. No pod calls the Kubernetes API.
serviceAccount:
  create: false
  # Default: the release's name if the chart creates it, or else the namespace's default account.
  name: ""
  annotations: {}

# Let your proxy pass large bodies and long streams, and not buffer replies.
ingress:
  enabled: false
  className: ""
  hosts: []
  # "/" would also publish the status page, and /metrics, which needs no key.
  paths: [/v1]
  tlsSecret: ""
  annotations: {}

# The same for the Gateway API.
httpRoute:
  enabled: false
  # Such as [{name: public, namespace: gateways}].
  parentRefs: []
  hosts: []
  paths: [/v1]
  # For a whole request. 0s means none; some gateways would otherwise cut a stream after 15 s.
  timeout: 0s

networkPolicy:
  enabled: true
  # Peers that may call the routers, Prometheus included. Empty admits everyone.
  routerClients: []

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
