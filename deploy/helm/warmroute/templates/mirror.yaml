{{- if include "warmroute.hasMirror" . }}
{{- $mirror := .Values.mirror | default dict }}
# Follows the caches of all vLLM pods. No request passes through it, so none fails while it restarts.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" (list . "mirror") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would each offer every server.
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "mirror") | nindent 6 }}
  template:
    metadata:
      {{- include "warmroute.podMetadata" (list . "mirror" "worker" $mirror) | nindent 6 }}
    spec:
      {{- include "warmroute.ownPodSettings" (list . $mirror) | nindent 6 }}
      containers:
        - name: mirror
          image: {{ quote .Values.images.router }}
          {{- include "warmroute.containerSettings" . | nindent 10 }}
          args:
            - worker
            - --config=/config/warmroute.yaml
            {{- include "warmroute.items" $mirror.extraArgs | indent 12 }}
          env:
            {{- include "warmroute.workerEnv" . | nindent 12 }}
            {{- include "warmroute.secretVariable" (list . "WARMROUTE_VLLM_API_KEY" "vllm-api-key" true) | nindent 12 }}
            {{- include "warmroute.items" $mirror.extraEnv | indent 12 }}
          resources: {{ $mirror.resources | default dict | toJson }}
          volumeMounts:
            {{- include "warmroute.mounts" . | nindent 12 }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- include "warmroute.items" $mirror.extraVolumeMounts | indent 12 }}
      volumes:
        {{- include "warmroute.volumes" . | nindent 8 }}
        {{- include "warmroute.clusterTlsVolume" (list . "tls.crt" "tls.key") | nindent 8 }}
        - {name: config, configMap: {name: {{ include "warmroute.nameOf" (list . "config") }}}}
        {{- include "warmroute.items" $mirror.extraVolumes | indent 8 }}
{{- end }}
