{{- if (.Values.serviceAccount).create }}
# It has no role, since no pod calls the Kubernetes API.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "warmroute.serviceAccount" . | quote }}
  labels:
    {{- include "warmroute.selector" (list . "service-account") | nindent 4 }}
  annotations: {{ .Values.serviceAccount.annotations | default dict | toJson }}
{{- end }}
