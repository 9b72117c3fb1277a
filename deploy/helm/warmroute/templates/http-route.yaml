{{- if (.Values.httpRoute).enabled }}
{{- $route := .Values.httpRoute }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
spec:
  parentRefs: {{ $route.parentRefs | default "" | required "httpRoute.parentRefs must name your Gateway" | toJson }}
  {{- with $route.hosts }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range $route.paths | default (list "/v1") }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs: [{name: {{ include "warmroute.nameOf" (list . "router") }}, port: 8000}]
      timeouts: {request: {{ $route.timeout | default "0s" | quote }}}
{{- end }}
