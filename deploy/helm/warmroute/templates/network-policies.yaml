{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmroute.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}, {port: grpc}]
      {{- with .Values.networkPolicy.routerClients }}
      from: {{ toJson . }}
      {{- end }}
{{- if ne .Values.workers.engine "none" }}
---
# This also closes vLLM's event ports, which show the tokens of every prompt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" (list . "worker") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmroute.selector" (list . "worker") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50100, endPort: 50163}] # A bridge takes one for each data-parallel rank.
      from:
        - podSelector:
            matchLabels:
              {{- include "warmroute.selector" (list . "router") | nindent 14 }}
{{- end }}
{{- if .Values.redis.bundled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmroute.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: redis}]
      from:
        - podSelector:
            matchLabels:
              {{- include "warmroute.memberLabel" . | nindent 14 }}
{{- end }}
{{- end }}
