{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "router") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.router.tlsSecret }}
      scheme: https
      # Prometheus calls each pod by an address that no certificate names, and sends no key.
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
{{- end }}
