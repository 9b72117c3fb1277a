{{/* The variables of every `warmroute worker`. */}}
{{- define "warmroute.workerEnv" -}}
{{ include "warmroute.env" . }}
- {name: WARMROUTE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- if .Values.clusterTlsSecret }}
- {name: WARMROUTE_CLUSTER_TLS_CERT, value: /cluster-tls/tls.crt}
- {name: WARMROUTE_CLUSTER_TLS_KEY, value: /cluster-tls/tls.key}
{{- end }}
{{- end }}

{{/* What a torch worker and a bridge share. A worker answers its health check once it has joined the cluster. */}}
{{- define "warmroute.worker" -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.clusterTlsSecret) -}}
{{ include "warmroute.containerSettings" . }}
ports: [{name: warmroute, containerPort: 50100}]
startupProbe:
  httpGet: {path: /health, port: 50100, scheme: {{ $scheme }}}
  periodSeconds: 5
  timeoutSeconds: 3
  failureThreshold: {{ div .Values.workers.startupSeconds 5 }}
livenessProbe: {httpGet: {path: /health, port: 50100, scheme: {{ $scheme }}}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
env:
  {{- include "warmroute.workerEnv" . | nindent 2 }}
  - {name: WARMROUTE_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: WARMROUTE_PORT, value: "50100"}
  {{- if ne .Values.workers.engine "torch" }}
  - {name: WARMROUTE_VLLM, value: "http://127.0.0.1:{{ .Values.vllm.port }}"}
  - {name: WARMROUTE_VLLM_EVENTS, value: "tcp://127.0.0.1:{{ .Values.vllm.eventsPort }}"}
  - {name: WARMROUTE_VLLM_REPLAY, value: "tcp://127.0.0.1:{{ .Values.vllm.replayPort }}"}
  {{- include "warmroute.secretVariable" (list . "WARMROUTE_VLLM_API_KEY" "vllm-api-key" true) | nindent 2 }}
  {{- end }}
  {{- with .Values.workers.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
args:
  - worker
  - {{ include "warmroute.model" . | quote }}
  {{- if eq .Values.workers.engine "torch" }}
  - --device={{ .Values.workers.device }}
  {{- end }}
  {{- include "warmroute.servedNames" . | indent 2 }}
  {{- range .Values.workers.extraArgs }}
  - {{ quote . }}
  {{- end }}
{{- end }}

{{- define "warmroute.bridge" -}}
name: warmroute-bridge
image: {{ quote .Values.images.router }}
{{ include "warmroute.worker" . }}
resources: {{ toJson .Values.vllm.bridgeResources }}
volumeMounts:
  {{- include "warmroute.mounts" . | nindent 2 }}
  {{- include "warmroute.items" .Values.workers.extraVolumeMounts | indent 2 }}
{{- end }}

{{/* Takes (list $ GPUS). */}}
{{- define "warmroute.engineResources" -}}
{{- $workers := (first .).Values.workers -}}
{{- $gpus := ternary (dict "limits" (dict $workers.gpuResource (last .))) dict (gt (last . | int) 0) -}}
{{ merge (deepCopy $workers.resources) $gpus | toJson }}
{{- end }}

{{/* Beside a bridge, vLLM listens on loopback, where the kubelet cannot call it. */}}
{{- define "warmroute.vllmCheck" -}}
{{- if .isMirrored -}}
httpGet: {path: /health, port: {{ .Values.vllm.port }}}
{{- else -}}
exec:
  command: [python3, -c, "import sys, urllib.request as r; r.urlopen(sys.argv[1])", "http://127.0.0.1:{{ .Values.vllm.port }}/health"]
{{- end }}
timeoutSeconds: 5
{{- end }}

{{- define "warmroute.vllm" -}}
name: vllm
image: {{ quote .Values.images.vllm }}
imagePullPolicy: {{ .Values.images.pullPolicy }}
command: [vllm, serve]
args:
  - {{ include "warmroute.model" . | quote }}
  {{- if and .isMirrored .Values.servedModelNames }}
  - --served-model-name
  {{- include "warmroute.items" .Values.servedModelNames | indent 2 }}
  {{- end }}
  - --host={{ if .isMirrored }}0.0.0.0{{ else }}127.0.0.1{{ end }}
  - --port={{ .Values.vllm.port }}
  - --tensor-parallel-size={{ .Values.vllm.tensorParallelSize }}
  - --enable-prefix-caching
  - --enable-prompt-tokens-details
  - '--kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://*:{{ .Values.vllm.eventsPort }}", "replay_endpoint": "tcp://*:{{ .Values.vllm.replayPort }}"}'
  {{- include "warmroute.items" .Values.vllm.extraArgs | indent 2 }}
env:
  {{- include "warmroute.secretVariable" (list . "HF_TOKEN" "hf-token" true) | nindent 2 }}
  - {name: VLLM_NO_USAGE_STATS, value: "1"}
  {{- include "warmroute.items" .Values.vllm.extraEnv | indent 2 }}
startupProbe:
  {{- include "warmroute.vllmCheck" . | nindent 2 }}
  periodSeconds: 5
  failureThreshold: {{ div .Values.workers.startupSeconds 5 }}
livenessProbe:
  {{- include "warmroute.vllmCheck" . | nindent 2 }}
  periodSeconds: 10
  failureThreshold: 6
resources: {{ include "warmroute.engineResources" (list . .Values.vllm.tensorParallelSize) }}
volumeMounts:
  - {name: warmroute-models, mountPath: /models, readOnly: true}
  - {name: warmroute-models, mountPath: /root/.cache}
  - {name: shm, mountPath: /dev/shm}
  {{- include "warmroute.items" .Values.workers.extraVolumeMounts | indent 2 }}
{{- end }}
