{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.router.tlsSecret) -}}
{{- $hasConfig := include "warmroute.hasConfig" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
spec:
  replicas: {{ .Values.router.replicas }}
  # A router is ready once a worker is.
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds 300 }}
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      {{- include "warmroute.podMetadata" (list . "router" "router" .Values.router) | nindent 6 }}
    spec:
      {{- include "warmroute.ownPodSettings" (list . .Values.router) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "warmroute.selector" (list . "router") | nindent 14 }}
      containers:
        - name: router
          image: {{ quote .Values.images.router }}
          {{- include "warmroute.containerSettings" . | nindent 10 }}
          args:
            - router
            {{- if not (include "warmroute.isFleet" .) }}
            - {{ include "warmroute.model" . | quote }}
            {{- end }}
            {{- if $hasConfig }}
            - --config=/config/warmroute.yaml
            {{- end }}
            - --host=0.0.0.0
            - --http-port=8000
            - --grpc-port=50051
            {{- if gt (int .Values.router.processes) 1 }}
            - --processes={{ .Values.router.processes }}
            {{- end }}
            {{- if .Values.router.tlsSecret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if .Values.clusterTlsSecret }}
            - --cluster-tls-ca=/cluster-tls/ca.crt
            {{- end }}
            {{- if .Values.router.usageLog }}
            - --usage-log=-
            {{- end }}
            {{- include "warmroute.servedNames" . | indent 12 }}
            {{- range .Values.router.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "warmroute.env" . | nindent 12 }}
            {{- if .Values.secrets.apiKeys }}
            # A file is read again when it changes, but may not be empty.
            - {name: WARMROUTE_API_KEY, value: "@/keys/api-keys"}
            {{- else }}
            {{- include "warmroute.secretVariable" (list . "WARMROUTE_API_KEY" "api-keys" false) | nindent 12 }}
            {{- end }}
            {{- with .Values.router.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports: [{name: http, containerPort: 8000}, {name: grpc, containerPort: 50051}]
          startupProbe: {httpGet: {path: /health, port: 8000, scheme: {{ $scheme }}}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /health, port: 8000, scheme: {{ $scheme }}}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /ready, port: 8000, scheme: {{ $scheme }}}, periodSeconds: 2, timeoutSeconds: 5}
          # A Service sends new calls for a moment after the pod has been told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources: {{ toJson .Values.router.resources }}
          volumeMounts:
            {{- include "warmroute.mounts" . | nindent 12 }}
            {{- if .Values.router.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $hasConfig }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
            {{- if .Values.secrets.apiKeys }}
            - {name: warmroute-keys, mountPath: /keys, readOnly: true}
            {{- end }}
            {{- include "warmroute.items" .Values.router.extraVolumeMounts | indent 12 }}
      volumes:
        {{- include "warmroute.volumes" . | nindent 8 }}
        {{- include "warmroute.clusterTlsVolume" (list . "ca.crt") | nindent 8 }}
        {{- with .Values.router.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- if $hasConfig }}
        - {name: config, configMap: {name: {{ include "warmroute.nameOf" (list . "config") }}}}
        {{- end }}
        {{- if .Values.secrets.apiKeys }}
        - name: warmroute-keys
          secret: {secretName: {{ include "warmroute.secret" . | quote }}, items: [{key: api-keys, path: api-keys}]}
        {{- end }}
        {{- include "warmroute.items" .Values.router.extraVolumes | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
spec:
  type: {{ .Values.router.serviceType }}
  selector:
    {{- include "warmroute.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "warmroute.metadata" (list . "router") | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.router.maxUnavailable }}
  # Without workers no router is ready, which must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "router") | nindent 6 }}
