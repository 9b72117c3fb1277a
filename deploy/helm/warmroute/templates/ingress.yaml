{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
  annotations:
    {{- range $name, $value := $ingress.annotations }}
    {{ quote $name }}: {{ quote $value }}
    {{- else }} {}
    {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls: [{secretName: {{ quote . }}, hosts: {{ $ingress.hosts | default list | toJson }}}]
  {{- end }}
  rules:
    {{- range $ingress.hosts | default (list "") }}
    - {{- with . }}
      host: {{ quote . }}
      {{- end }}
      http:
        paths:
          {{- range $ingress.paths | default (list "/v1") }}
          - path: {{ quote . }}
            pathType: Prefix
            backend: {service: {name: {{ include "warmroute.nameOf" (list $ "router") }}, port: {name: http}}}
          {{- end }}
    {{- end }}
{{- end }}
