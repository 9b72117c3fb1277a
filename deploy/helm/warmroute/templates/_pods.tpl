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

{{/* Takes (list $ COMPONENT). */}}
{{- define "warmroute.metadata" -}}
name: {{ include "warmroute.name" (first .) }}-{{ last . }}
labels:
  {{- include "warmroute.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Marks the pods that may call Redis. It is a label of its own, since it also goes on pods that are not ours. */}}
{{- define "warmroute.memberLabel" -}}
warmroute-member: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "warmroute.podMetadata" -}}
{{- $ := first . -}}
{{- $secrets := $.Values.secrets -}}
{{- $read := dict "router" (omit $secrets "vllmApiKey") "worker" (omit $secrets "apiKeys") "redis" $secrets.existingSecret -}}
labels:
  {{- include "warmroute.selector" . | nindent 2 }}
  {{- include "warmroute.memberLabel" $ | nindent 2 }}
annotations:
  # A process reads its secrets once, so changed ones must start new pods. Only those: a new worker has a cold cache.
  checksum/secrets: {{ list (get $read (last .)) $.Values.redis.url | toJson | sha256sum }}
{{- end }}

{{- define "warmroute.podSettings" -}}
# Or a Service whose name starts with "warmroute" would overwrite variables such as WARMROUTE_PORT.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
{{- with .Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "warmroute.ownPodSettings" -}}
{{ include "warmroute.podSettings" . }}
automountServiceAccountToken: false
securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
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
- {name: WARMROUTE_CLUSTER, value: "{{ .Release.Namespace }}/{{ .Release.Name }}"}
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
