{{- range $name, $server := .Values.servers }}
{{- if $server }}
---
# A headless Service, whose name in DNS stands for the address of each ready pod.
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list $ (printf "servers-%s" $name)) | nindent 2 }}
  namespace: {{ $server.namespace | default $.Release.Namespace | quote }}
spec:
  clusterIP: None
  selector:
    {{- range $label, $value := $server.selector }}
    {{ quote $label }}: {{ quote $value }}
    {{- end }}
  ports: [{name: http, port: {{ $server.port | default $.Values.vllm.port }}}]
{{- end }}
{{- end }}
