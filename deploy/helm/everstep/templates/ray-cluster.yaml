{{- $live := dict }}
{{- if .Values.ray.autoscaling.enabled }}
{{- /* An upgrade keeps the sizes that the autoscaler has chosen. */}}
{{- range lookup "ray.io/v1" "RayCluster" .Release.Namespace (include "everstep.name" .) | dig "spec" "workerGroupSpecs" list }}
{{- $_ := set $live .groupName .replicas }}
{{- end }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  {{- $metadata := include "everstep.metadata" (list . "") | fromYaml }}
  {{- $_ := merge $metadata.labels .Values.ray.clusterLabels }}
  {{- with .Values.ray.clusterAnnotations }}{{ $_ = set $metadata "annotations" . }}{{ end }}
  {{- toYaml $metadata | nindent 2 }}
spec:
  rayVersion: {{ index .Chart.Annotations "everstep.io/ray-version" | quote }}
  authOptions:
    mode: token
    secretName: {{ include "everstep.secretName" . | quote }}
  # Otherwise pods would keep their old image.
  upgradeStrategy: {type: Recreate}
  enableInTreeAutoscaling: {{ .Values.ray.autoscaling.enabled }}
  {{- if .Values.ray.autoscaling.enabled }}
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ int .Values.ray.autoscaling.idleSeconds }}
    {{- include "everstep.container" . | nindent 4 }}
    # The sidecar has none of the head's variables, and the image has no account for another userId.
    env:
      - {name: HOME, value: /home/everstep}
      - {name: USER, value: everstep}
      - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      - {name: home, mountPath: /home/everstep}
  {{- end }}
  headGroupSpec:
    {{- include "everstep.headGroup" . | nindent 4 }}
  workerGroupSpecs:
    {{- range $name, $own := .Values.workerGroups }}
    {{- if kindIs "map" $own }}
    {{- $group := deepCopy $.Values.workerDefaults }}
    {{- range $field, $value := $own }}{{ $_ := set $group $field $value }}{{ end }}
    {{- $_ := set $group "name" $name }}
    {{- include "everstep.checkGroup" $group }}
    {{- if and $group.hostNetwork $.Values.networkPolicy.enabled (not $.Values.networkPolicy.nodeCidrs) }}
    {{- fail (printf "workerGroups.%s has hostNetwork, so the NetworkPolicy would keep it from the head. Set networkPolicy.nodeCidrs." $name) }}
    {{- end }}
    {{- $_ = set $group "replicas" (get $live $name | default 0 | max $group.minReplicas | min $group.maxReplicas) }}
    - {{ include "everstep.workerGroup" (list $ $group) | indent 6 | trim }}
    {{- end }}
    {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "everstep.metadata" (list . "-files") | nindent 2 }}
data:
  # Without this file in its HOME, a Ray head asks cloud metadata addresses where it runs.
  ray_bootstrap_config.yaml: |
    provider:
      type: local
  node_labels.py: |
    {{- .Files.Get "files/node_labels.py" | nindent 4 }}
