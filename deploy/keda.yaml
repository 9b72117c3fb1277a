# Scales a vLLM Deployment on its model's backlog. Set the Deployment, Prometheus's address and the model's name.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm-chat
spec:
  scaleTargetRef:
    name: vllm-chat
  minReplicaCount: 1 # A model without a server has no backlog, so nothing would start the first.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A new pod takes minutes to load, and a removed one takes its cache with it.
        scaleUp:
          stabilizationWindowSeconds: 30
          policies: [{type: Pods, value: 2, periodSeconds: 300}]
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 600}]
  triggers:
    - type: prometheus
      metricType: AverageValue # The threshold is for each pod.
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Each router tells the seconds of prefill that its own prompts still need.
        query: sum(avg_over_time(warmroute_backlog_seconds{model="chat"}[1m]))
        threshold: "2"
