{{/* RBAC cannot tell one agent from another, but a pod's token names its node. */}}
{{- define "gpuwarden.callersNode" -}}
request.userInfo.?extra["authentication.kubernetes.io/node-name"][0].orValue("")
{{- end }}

{{/*
A binding, and the start of its policy, which applies only to the agent. The rest of the policy's
spec follows it. Takes the root, an ending for the name, and whether the policy is to be checked
once for each pod of the request's namespace, which it then sees as `params`.
*/}}
{{- define "gpuwarden.policy" }}
{{- $name := print (include "gpuwarden.globalName" .root) .ending }}
{{- $metadata := dict "name" $name "labels" (include "gpuwarden.labels" (list .root) | fromJson) }}
{{- $account := printf "system:serviceaccount:%s:%s" .root.Release.Namespace (include "gpuwarden.serviceAccount" .root) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ toJson $metadata }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- if .forEachPod }}
  # Deny would hold for everyone's requests, and not only for the agent's.
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ toJson $metadata }}
spec:
  failurePolicy: Fail
  {{- if .forEachPod }}
  paramKind: {apiVersion: v1, kind: Pod}
  {{- end }}
  matchConditions:
    - {name: agent, expression: {{ printf "request.userInfo.username == '%s'" $account | quote }}}
{{- end }}

{{/* Matches the patches with which the reaper stops an owner. */}}
{{- define "gpuwarden.matchOwners" }}
  matchConstraints:
    resourceRules:
      {{- range include "gpuwarden.ownerResources" . | fromJsonArray }}
      - {apiGroups: [{{ .group }}], apiVersions: ["*"], operations: [UPDATE], resources: [{{ .resource }}]}
      {{- end }}
{{- end }}
