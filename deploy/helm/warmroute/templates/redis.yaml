{{- if .Values.redis.bundled }}
# The index is derived state that workers publish again, so Redis needs no volume and no replica.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would each see some of the workers.
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      {{- include "warmroute.podMetadata" (list . "redis" "redis" .Values.redis) | nindent 6 }}
    spec:
      {{- include "warmroute.ownPodSettings" (list . .Values.redis) | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.images.redis }}
          {{- include "warmroute.containerSettings" . | nindent 10 }}
          # The password goes in on standard input, since arguments show in `ps`.
          command:
            - sh
            - -c
            - |
              case "$REDIS_PASSWORD" in ""|*[!A-Za-z0-9_-]*)
                echo "redis-password goes into a URL, so it must be letters, digits, - and _, without a newline" >&2
                exit 1
              esac
              exec redis-server - "$@" <<END
              requirepass "$REDIS_PASSWORD"
              END
            - sh
          args: [--bind, 0.0.0.0, --port, "6379", --save, "", --maxmemory, {{ .Values.redis.maxMemory }}, --maxmemory-policy, noeviction]
          env:
            {{- include "warmroute.secretVariable" (list . "REDIS_PASSWORD" "redis-password" false) | nindent 12 }}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: 6379}}
          resources: {{ toJson .Values.redis.resources }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list . "redis") | nindent 2 }}
spec:
  selector:
    {{- include "warmroute.selector" (list . "redis") | nindent 4 }}
  ports: [{name: redis, port: 6379, targetPort: redis}]
{{- end }}
