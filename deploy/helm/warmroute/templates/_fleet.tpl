{{/*
What the release serves. With `servers` or `models` it is a fleet, whose routers serve every model that has a worker.
Otherwise it is the one `model`.

`helm upgrade --reuse-values` leaves out the defaults of values that are newer than the installed chart, so every
template must work without those.
*/}}

{{/* Not empty for a fleet. */}}
{{- define "warmroute.isFleet" -}}
{{- if or .Values.servers .Values.models (.Values.config).servers -}}
{{- if or .Values.model .Values.servedModelNames -}}
{{- fail "model and servedModelNames do not go with servers or models. Empty them; for the chart to run that model too, put it under models.NAME" -}}
{{- end -}}
true
{{- end }}
{{- end }}

{{- define "warmroute.model" -}}
{{ .Values.model | default "HuggingFaceTB/SmolLM2-135M-Instruct" }}
{{- end }}

{{/*
Routers and workers meet under this name. Workers of one model refuse those of another, so each model gets a name of its
own, and both are served during a rollout. Bridges in pods that are not ours keep the name that they were patched with,
until the model changes.
*/}}
{{- define "warmroute.cluster" -}}
{{- $name := printf "%s/%s" .Release.Namespace .Release.Name -}}
{{- $model := include "warmroute.model" . -}}
{{- $ofModel := printf "%s/%s" $name (list $model .Values.workers.engine | toJson | sha256sum | trunc 8) -}}
{{- if or .pool (include "warmroute.isFleet" .) -}}
{{- else if ne .Values.workers.engine "none" -}}
  {{- $name = $ofModel -}}
{{- else -}}
  {{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "warmroute.nameOf" (list . "router")) -}}
    {{- $live := first .spec.template.spec.containers -}}
    {{- if or (ne (index $live.args 1) $model) (not (has (dict "name" "WARMROUTE_CLUSTER" "value" $name) $live.env)) -}}
      {{- $name = $ofModel -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{ $name }}
{{- end }}

{{/*
The Deployments that hold models, as JSON. Each of `pools` stands in for `$` in the templates: it has the values with
its own laid over them, its `component`, and `isMirrored` if it is vLLM without a bridge.
*/}}
{{- define "warmroute.pools" -}}
{{- $pools := list -}}
{{- $release := dict "Name" .Release.Name "Namespace" .Release.Namespace "Service" .Release.Service -}}
{{- if include "warmroute.isFleet" . -}}
  {{- range $name, $own := .Values.models -}}
    {{- if $own -}}
      {{- $values := mergeOverwrite (deepCopy (omit $.Values "models" "servers" "config")) (deepCopy $own) -}}
      {{- $component := printf "model-%s" $name -}}
      {{- if eq $values.workers.engine "none" -}}
        {{- fail (printf "models.%s needs workers.engine torch or vllm" $name) -}}
      {{- else if and (eq $values.workers.engine "torch") $values.servedModelNames -}}
        {{- /* Two models cannot share a name, so another model replaces the whole Deployment. */ -}}
        {{- $component = printf "%s-%s" $component (sha256sum $values.model | trunc 4) -}}
      {{- end -}}
      {{- $isMirrored := eq $values.workers.engine "vllm" -}}
      {{- $pools = append $pools (dict "Values" $values "Release" $release "pool" $name "component" $component "isMirrored" $isMirrored) -}}
    {{- end -}}
  {{- end -}}
{{- else if ne .Values.workers.engine "none" -}}
  {{- $pools = list (dict "Values" .Values "Release" $release "component" "worker") -}}
{{- end -}}
{{ dict "pools" $pools | toJson }}
{{- end }}

{{/* The file of --config, as JSON. */}}
{{- define "warmroute.config" -}}
{{- $config := deepCopy (.Values.config | default dict) -}}
{{- $servers := $config.servers | default list -}}
{{- range $name, $server := .Values.servers -}}
  {{- if $server -}}
    {{- $service := include "warmroute.nameOf" (list $ (printf "servers-%s" $name)) -}}
    {{- $namespace := $server.namespace | default $.Release.Namespace -}}
    {{- $url := printf "dns+http://%s.%s.svc:%d" $service $namespace ($server.port | default $.Values.vllm.port | int) -}}
    {{- $servers = append $servers (merge (dict "url" $url) ($server.settings | default dict)) -}}
  {{- end -}}
{{- end -}}
{{- range (include "warmroute.pools" . | fromJson).pools -}}
  {{- if .isMirrored -}}
    {{- $service := include "warmroute.nameOf" (list . .component) -}}
    {{- $url := printf "dns+http://%s.%s.svc:%d" $service .Release.Namespace (int .Values.vllm.port) -}}
    {{- $events := printf "tcp://*:%d" (int .Values.vllm.eventsPort) -}}
    {{- $replay := printf "tcp://*:%d" (int .Values.vllm.replayPort) -}}
    {{- $servers = append $servers (dict "url" $url "events" $events "replay" $replay) -}}
  {{- end -}}
{{- end -}}
{{- if $servers -}}
  {{- $_ := set $config "servers" $servers -}}
{{- end -}}
{{ toJson $config }}
{{- end }}

{{/* Not empty if routers read the config file. */}}
{{- define "warmroute.hasConfig" -}}
{{- if or (include "warmroute.isFleet" .) .Values.config }}true{{ end }}
{{- end }}

{{/* Not empty if there are servers to mirror. */}}
{{- define "warmroute.hasMirror" -}}
{{- if (include "warmroute.config" . | fromJson).servers }}true{{ end }}
{{- end }}
