{{- range (include "warmroute.pools" . | fromJson).pools }}
{{- $workers := .Values.workers }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" (list . .component) | nindent 2 }}
spec:
  {{- if not $workers.autoscaled }}
  replicas: {{ $workers.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $workers.startupSeconds .Values.drainSeconds 300 }}
  # A new pod may need the GPUs of the one that it replaces.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . .component) | nindent 6 }}
  template:
    metadata:
      {{- include "warmroute.podMetadata" (list . .component (ternary "worker" "vllm" (not .isMirrored)) $workers) | nindent 6 }}
    spec:
      {{- include "warmroute.ownPodSettings" (list . $workers) | nindent 6 }}
      {{- if eq $workers.engine "torch" }}
      containers:
        - name: worker
          image: {{ quote .Values.images.worker }}
          {{- include "warmroute.worker" . | nindent 10 }}
          resources: {{ include "warmroute.engineResources" (list . (ternary 1 0 (eq $workers.device "cuda"))) }}
          volumeMounts:
            {{- include "warmroute.mounts" . | nindent 12 }}
            - {name: warmroute-models, mountPath: /home/warmroute/.cache}
            - {name: shm, mountPath: /dev/shm}
            {{- include "warmroute.items" $workers.extraVolumeMounts | indent 12 }}
      {{- else if .isMirrored }}
      containers:
        - {{- include "warmroute.vllm" . | nindent 10 }}
          # A pod leaves DNS when it is told to stop, and routers then let its requests finish.
          lifecycle: {preStop: {exec: {command: [sleep, {{ quote .Values.drainSeconds }}]}}}
      {{- else }}
      initContainers:
        - {{- include "warmroute.vllm" . | nindent 10 }}
          restartPolicy: Always
      containers:
        - {{- include "warmroute.bridge" . | nindent 10 }}
      {{- end }}
      volumes:
        {{- include "warmroute.volumes" . | nindent 8 }}
        {{- if not .isMirrored }}
        {{- include "warmroute.clusterTlsVolume" (list . "tls.crt" "tls.key") | nindent 8 }}
        {{- end }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $workers.sharedMemory }}}}
        {{- include "warmroute.items" $workers.extraVolumes | indent 8 }}
{{- if .isMirrored }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list . .component) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "warmroute.selector" (list . .component) | nindent 4 }}
  ports: [{name: http, port: {{ .Values.vllm.port }}}]
{{- end }}
{{- end }}
