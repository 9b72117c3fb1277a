{{- $given := .Values.secrets }}
{{- if and .Values.redis.bundled .Values.redis.url }}
{{- fail "redis.url needs redis.bundled=false" }}
{{- end }}
{{- if $given.existingSecret }}
{{- if or $given.apiKeys $given.hfToken $given.vllmApiKey .Values.redis.url }}
{{- fail "with secrets.existingSecret, put the API keys, tokens and Redis URL into that Secret" }}
{{- end }}
{{- else }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "warmroute.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "warmroute.name" . }}
  labels:
    {{- include "warmroute.selector" (list . "secret") | nindent 4 }}
data:
  cluster-secret: {{ get $old "cluster-secret" | default (randAlphaNum 48 | b64enc) | quote }}
  api-keys: {{ join "\n" $given.apiKeys | b64enc | quote }}
  {{- if .Values.redis.bundled }}
  redis-password: {{ get $old "redis-password" | default (randAlphaNum 48 | b64enc) | quote }}
  {{- else }}
  redis-url: {{ required "redis.bundled=false needs redis.url or secrets.existingSecret" .Values.redis.url | b64enc | quote }}
  {{- end }}
  {{- with $given.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
  {{- with $given.vllmApiKey }}
  vllm-api-key: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
