{{- if .Values.podMonitor.enabled }}
{{- $node := list "__meta_kubernetes_pod_node_name" }}
{{- $endpoint := deepCopy (.Values.podMonitor.endpoint | default dict) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "gpuwarden.metadata" (list . .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "gpuwarden.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # gpuwarden_incident_info has a `node` of its own.
      honorLabels: true
      # A series belongs to the node, and goes on when the agent's pod is replaced.
      relabelings:
        - {action: replace, targetLabel: node, sourceLabels: {{ toJson $node }}}
        - {action: replace, targetLabel: instance, sourceLabels: {{ toJson $node }}}
        - {action: replace, targetLabel: job, replacement: gpuwarden}
        - {action: labeldrop, regex: pod|namespace|container}
        {{- with $endpoint.relabelings }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with omit $endpoint "relabelings" }}{{ toYaml . | nindent 6 }}{{ end }}
{{- end }}

{{- if .Values.prometheusRule.enabled }}
{{- $disabled := .Values.prometheusRule.disabled | default dict }}
{{- $alerts := list }}
{{- $groups := list }}
{{- range $path, $_ := .Files.Glob "prometheus/*.rules.yml" }}
{{- range $group := ($.Files.Get $path | fromYaml).groups }}
{{- $kept := list }}
{{- range $rule := $group.rules }}
{{- with $rule.alert }}{{ $alerts = append $alerts . }}{{ end }}
{{- if not (get $disabled ($rule.alert | default "")) }}{{ $kept = append $kept $rule }}{{ end }}
{{- end }}
{{- if $kept }}{{ $groups = append $groups (set $group "rules" $kept) }}{{ end }}
{{- end }}
{{- end }}
{{- range $name, $_ := $disabled }}
{{- if not (has $name $alerts) }}
{{- fail (printf "prometheusRule.disabled names %s, which is not an alert. The alerts are %s." $name (join ", " $alerts)) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "gpuwarden.metadata" (list . .Values.prometheusRule.labels) }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}

{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuwarden.name" . }}-dashboards
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpuwarden.labels" (list . .Values.dashboards.labels) }}
data:
  {{- range $path, $_ := .Files.Glob "grafana/*.json" }}
  gpuwarden-{{ base $path }}: {{ $.Files.Get $path | quote }}
  {{- end }}
{{- end }}
