{{/*
The pod leaves while the GPU Operator upgrades the driver or changes MIG. A pause would not do,
since the NVIDIA runtime brings the new libraries only into a new container. In DRA mode the
operator sets only the last two of these labels.
*/}}
{{- define "gpuwarden.notPaused" -}}
{{- range list "client" "device-plugin" "dcgm-exporter" "dra-validator" "dcgm-exporter-dra" }}
- key: nvidia.com/gpu.deploy.{{ . }}
  operator: NotIn
  values: [paused-for-driver-upgrade, paused-for-mig-change]
{{- end }}
{{- end }}

{{/*
A node needs to match only one term. So that the user's terms narrow the choice of nodes and do not
widen it, each of them is joined with each entry of gpuNodes.
*/}}
{{- define "gpuwarden.affinity" -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $nodeAffinity := $affinity.nodeAffinity | default dict }}
{{- $userTerms := dig $required "nodeSelectorTerms" list $nodeAffinity | default (list dict) }}
{{- $notPaused := include "gpuwarden.notPaused" . | fromYamlArray }}

{{- $terms := list }}
{{- range $gpuNode := .Values.gpuNodes | default (list dict) }}
{{- range $userTerm := $userTerms }}
{{- $expressions := concat (list $gpuNode | compact) $notPaused ($userTerm.matchExpressions | default list) }}
{{- $terms = append $terms (set (deepCopy $userTerm) "matchExpressions" $expressions) }}
{{- end }}
{{- end }}

{{- $_ := set $nodeAffinity $required (dict "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $nodeAffinity | toYaml }}
{{- end }}
