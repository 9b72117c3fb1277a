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
  {{- include "warmroute.env" . | nindent 2 }}
  - {name: WARMROUTE_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: WARMROUTE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: WARMROUTE_PORT, value: "50100"}
  {{- if .Values.clusterTlsSecret }}
  - {name: WARMROUTE_CLUSTER_TLS_CERT, value: /cluster-tls/tls.crt}
  - {name: WARMROUTE_CLUSTER_TLS_KEY, value: /cluster-tls/tls.key}
  {{- end }}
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
  - {{ quote .Values.model }}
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
{{- end }}

{{/* Takes (list $ GPUS). */}}
{{- define "warmroute.engineResources" -}}
{{- $workers := (first .).Values.workers -}}
{{- $gpus := ternary (dict "limits" (dict $workers.gpuResource (last .))) dict (gt (last . | int) 0) -}}
{{ merge (deepCopy $workers.resources) $gpus | toJson }}
{{- end }}

{{/* vLLM listens on loopback, where the kubelet cannot call it. */}}
{{- define "warmroute.vllmCheck" -}}
exec:
  command: [python3, -c, "import sys, urllib.request as r; r.urlopen(sys.argv[1])", "http://127.0.0.1:{{ .Values.vllm.port }}/health"]
timeoutSeconds: 5
{{- end }}
