{{- if ne .Values.workers.engine "none" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" (list . "worker") | nindent 2 }}
spec:
  replicas: {{ .Values.workers.replicas }}
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds .Values.drainSeconds 300 }}
  # A new pod may need the GPUs of the one that it replaces.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "worker") | nindent 6 }}
  template:
    metadata:
      {{- include "warmroute.podMetadata" (list . "worker") | nindent 6 }}
    spec:
      {{- include "warmroute.ownPodSettings" . | nindent 6 }}
      {{- with .Values.workers.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.workers.nodeSelector }}
      tolerations: {{ toJson .Values.workers.tolerations }}
      {{- if eq .Values.workers.engine "torch" }}
      containers:
        - name: worker
          image: {{ quote .Values.images.worker }}
          {{- include "warmroute.worker" . | nindent 10 }}
          resources: {{ include "warmroute.engineResources" (list . (ternary 1 0 (eq .Values.workers.device "cuda"))) }}
          volumeMounts:
            {{- include "warmroute.mounts" . | nindent 12 }}
            - {name: warmroute-models, mountPath: /home/warmroute/.cache}
            - {name: shm, mountPath: /dev/shm}
      {{- else }}
      initContainers:
        - name: vllm
          image: {{ quote .Values.images.vllm }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          restartPolicy: Always
          command: [vllm, serve]
          args:
            - {{ quote .Values.model }}
            - --host=127.0.0.1
            - --port={{ .Values.vllm.port }}
            - --tensor-parallel-size={{ .Values.vllm.tensorParallelSize }}
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - '--kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://*:{{ .Values.vllm.eventsPort }}", "replay_endpoint": "tcp://*:{{ .Values.vllm.replayPort }}"}'
            {{- range .Values.vllm.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "warmroute.secretVariable" (list . "HF_TOKEN" "hf-token" true) | nindent 12 }}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            {{- with .Values.vllm.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          startupProbe:
            {{- include "warmroute.vllmCheck" . | nindent 12 }}
            periodSeconds: 5
            failureThreshold: {{ div .Values.workers.startupSeconds 5 }}
          livenessProbe:
            {{- include "warmroute.vllmCheck" . | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          resources: {{ include "warmroute.engineResources" (list . .Values.vllm.tensorParallelSize) }}
          volumeMounts:
            - {name: warmroute-models, mountPath: /models, readOnly: true}
            - {name: warmroute-models, mountPath: /root/.cache}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - {{- include "warmroute.bridge" . | nindent 10 }}
      {{- end }}
      volumes:
        {{- include "warmroute.volumes" . | nindent 8 }}
        {{- include "warmroute.clusterTlsVolume" (list . "tls.crt" "tls.key") | nindent 8 }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .Values.workers.sharedMemory }}}}
{{- end }}
