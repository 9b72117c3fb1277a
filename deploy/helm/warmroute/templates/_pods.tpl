{{/* Short enough to leave room for every suffix. */}}
{{- define "warmroute.name" -}}
{{- ternary .Release.Name (printf "%s-warmroute" .Release.Name) (contains "warmroute" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "warmroute.secret" -}}
{{ .Values.secrets.existingSecret | default (include "warmroute.name" .) }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "warmroute.selector" -}}
app.kubernetes.io/name: warmroute
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT). A Service's name may have 63 characters. */}}
{{- define "warmroute.nameOf" -}}
{{ include "warmroute.name" (first .) | trunc (sub 62 (len (last .)) | int) | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "warmroute.metadata" -}}
name: {{ include "warmroute.nameOf" . }}
labels:
  {{- include "warmroute.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Marks the pods that may call Redis. It is a label of its own, since it also goes on pods that are not ours. */}}
{{- define "warmroute.memberLabel" -}}
warmroute-member: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ COMPONENT KIND POD_VALUES). */}}
{{- define "warmroute.podMetadata" -}}
{{- $ := first . -}}
{{- $kind := index . 2 -}}
{{- $pod := last . -}}
{{- $secrets := $.Values.secrets -}}
{{- $read := dict "router" (omit $secrets "vllmApiKey" "apiKeys") "worker" (omit $secrets "apiKeys") "redis" $secrets.existingSecret -}}
labels:
  {{- include "warmroute.selector" (slice . 0 2) | nindent 2 }}
  {{- if ne $kind "vllm" }}
  {{- include "warmroute.memberLabel" $ | nindent 2 }}
  {{- end }}
  {{- range $name, $value := omit ($pod.podLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" }}
  {{ quote $name }}: {{ quote $value }}
  {{- end }}
annotations:
  # A process reads its secrets once, so changed ones must start new pods. Only those: a new worker has a cold cache.
  {{- if eq $kind "vllm" }}
  checksum/secrets: {{ $secrets.hfToken | toJson | sha256sum }}
  {{- else }}
  checksum/secrets: {{ list (get $read $kind) $.Values.redis.url | toJson | sha256sum }}
  {{- end }}
  {{- range $name, $value := $pod.podAnnotations }}
  {{ quote $name }}: {{ quote $value }}
  {{- end }}
{{- end }}

{{/* What a container of ours needs of its pod, whoever owns that. */}}
{{- define "warmroute.podSettings" -}}
# Or a Service whose name starts with "warmroute" would overwrite variables such as WARMROUTE_PORT.
enableServiceLinks: false
{{- with .Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ POD_VALUES). */}}
{{- define "warmroute.ownPodSettings" -}}
{{- $ := first . -}}
{{ include "warmroute.podSettings" $ }}
terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 30 }}
automountServiceAccountToken: false
securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
{{- with include "warmroute.serviceAccount" $ }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- range $name, $value := pick (last .) "affinity" "nodeSelector" "priorityClassName" "runtimeClassName" "tolerations" }}
{{- if $value }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "warmroute.serviceAccount" -}}
{{- with .Values.serviceAccount -}}
{{ .name | default (ternary (include "warmroute.name" $) "" (not (not .create))) }}
{{- end }}
{{- end }}

{{/* Takes a list, which may be missing, and gives its items as further ones of a list in YAML. */}}
{{- define "warmroute.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "warmroute.containerSettings" -}}
imagePullPolicy: {{ .Values.images.pullPolicy }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list $ VARIABLE KEY IS_OPTIONAL). */}}
{{- define "warmroute.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "warmroute.secret" (first .) | quote }}, key: {{ index . 2 }}, optional: {{ last . }}}
{{- end }}

{{- define "warmroute.env" -}}
{{- if .Values.redis.bundled -}}
{{ include "warmroute.secretVariable" (list . "REDIS_PASSWORD" "redis-password" false) }}
- {name: WARMROUTE_REDIS, value: "redis://:$(REDIS_PASSWORD)@{{ include "warmroute.name" . }}-redis:6379"}
{{- else -}}
{{ include "warmroute.secretVariable" (list . "WARMROUTE_REDIS" "redis-url" false) }}
{{- end }}
{{ include "warmroute.secretVariable" (list . "WARMROUTE_CLUSTER_SECRET" "cluster-secret" false) }}
{{ include "warmroute.secretVariable" (list . "HF_TOKEN" "hf-token" true) }}
- {name: WARMROUTE_CLUSTER, value: {{ include "warmroute.cluster" . | quote }}}
- {name: WARMROUTE_LOG_FORMAT, value: {{ .Values.logFormat }}}
- {name: WARMROUTE_DRAIN_SECONDS, value: {{ quote .Values.drainSeconds }}}
{{- end }}

{{- define "warmroute.servedNames" -}}
{{- range .Values.servedModelNames }}
- {{ printf "--served-model-name=%s" . | quote }}
{{- end }}
{{- end }}

{{- define "warmroute.volumes" -}}
- {name: warmroute-home, emptyDir: {}}
- {name: warmroute-tmp, emptyDir: {}}
- name: warmroute-models
  {{- with .Values.modelCache.existingClaim }}
  persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}

{{/* Takes (list $ KEY...), so that a router is not given the workers' key. */}}
{{- define "warmroute.clusterTlsVolume" -}}
{{- with (first .).Values.clusterTlsSecret -}}
- name: warmroute-cluster-tls
  secret:
    secretName: {{ quote . }}
    items:
      {{- range rest $ }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end }}
{{- end }}

{{- define "warmroute.mounts" -}}
- {name: warmroute-home, mountPath: /home/warmroute}
- {name: warmroute-tmp, mountPath: /tmp}
- {name: warmroute-models, mountPath: /models, readOnly: true}
{{- if .Values.clusterTlsSecret }}
- {name: warmroute-cluster-tls, mountPath: /cluster-tls, readOnly: true}
{{- end }}
{{- end }}
