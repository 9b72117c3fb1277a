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
{{- range (include "warmroute.pools" . | fromJson).pools }}
---
# This also closes vLLM's event ports, which show the tokens of every prompt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" (list . .component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmroute.selector" (list . .component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "warmroute.selector" (list . "router") | nindent 14 }}
      {{- if .isMirrored }}
      ports: [{port: {{ .Values.vllm.port }}}]
    - from:
        - podSelector:
            matchLabels:
              {{- include "warmroute.selector" (list . "mirror") | nindent 14 }}
      {{- else }}
      ports: [{port: 50100, endPort: 50163}] # A bridge takes one for each data-parallel rank.
      {{- end }}
    - from: # They pull KV from each other.
        - podSelector:
            matchLabels:
              {{- include "warmroute.selector" (list . .component) | nindent 14 }}
{{- end }}
{{- if include "warmroute.hasMirror" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmroute.metadata" (list . "mirror") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmroute.selector" (list . "mirror") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: # On any port, since it takes a free one for each server.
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
