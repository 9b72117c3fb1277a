{{- if and (eq .Values.workers.engine "none") (not (include "warmroute.isFleet" .)) }}
# A patch that adds a bridge to the pods of a vLLM Deployment that already runs.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmroute.metadata" (list . "bridge-patch") | nindent 2 }}
data:
  patch: |
    spec:
      template:
        metadata:
          labels:
            {{- include "warmroute.memberLabel" . | nindent 12 }}
        spec:
          {{- include "warmroute.podSettings" . | nindent 10 }}
          # Without this line the bridge would go first, and be the container that `kubectl logs` shows.
          $setElementOrder/containers: []
          containers:
            - {{- include "warmroute.bridge" . | nindent 14 }}
              # Both containers start at once, and a bridge that finds no server ends.
              command:
                - sh
                - -c
                - >-
                  until python -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])' "$WARMROUTE_VLLM/health"
                  2>/dev/null; do sleep 2; done; exec warmroute "$@"
                - sh
          volumes:
            {{- include "warmroute.volumes" . | nindent 12 }}
            {{- include "warmroute.clusterTlsVolume" (list . "tls.crt" "tls.key") | nindent 12 }}
            {{- include "warmroute.items" .Values.workers.extraVolumes | indent 12 }}
{{- end }}
