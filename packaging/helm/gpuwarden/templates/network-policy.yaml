{{- $missing := "The values have no networkPolicy. Upgrade with --reset-then-reuse-values in place of --reuse-values." }}
{{- if (required $missing .Values.networkPolicy).enabled }}
# The kubelet's probes need no rule, since a pod can always be reached from its own node.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "gpuwarden.metadata" (list .) }}
spec:
  podSelector:
    matchLabels:
      {{- include "gpuwarden.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: {{ int .Values.port }}}
      from:
        # Every pod of the agent's own namespace. With no peer at all, the rule would admit everyone.
        - podSelector: {}
        {{- with .Values.networkPolicy.namespaces }}
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
        {{- end }}
        {{- with .Values.networkPolicy.extraFrom }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
