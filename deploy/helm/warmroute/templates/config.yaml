{{- if include "warmroute.hasConfig" . }}
# Pods read it again when it changes, so a change restarts none.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmroute.metadata" (list . "config") | nindent 2 }}
data:
  warmroute.yaml: |
    {{- include "warmroute.config" . | fromJson | toYaml | nindent 4 }}
{{- end }}
