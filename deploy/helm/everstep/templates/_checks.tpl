{{/* The rules that span values, which the schema could not explain. */}}

{{- define "everstep.check" -}}
{{- if not .Values.image.repository }}
{{- fail "image.repository is not set, and no image is published. Build docker/Dockerfile, push it to your registry, and name it." }}
{{- end }}
{{- $isElastic := eq (get .Values.ray.clusterAnnotations "kueue.x-k8s.io/elastic-job") "true" }}
{{- if and (hasKey .Values.ray.clusterLabels "kueue.x-k8s.io/queue-name") .Values.ray.autoscaling.enabled (not $isElastic) }}
{{- fail "Kueue refuses a RayCluster that autoscales, unless it is an elastic job. Turn ray.autoscaling.enabled off, or set kueue.x-k8s.io/elastic-job to \"true\" in ray.clusterAnnotations." }}
{{- end }}
{{- if gt (len (include "everstep.name" .)) 40 }}
{{- fail (printf "The name %s has over 40 characters, which KubeRay would cut. Give the release a shorter one." (include "everstep.name" .)) }}
{{- end }}
{{- if and (gt (include "everstep.replicas" . | int) 1) (not .Values.database.urlSecret) }}
{{- fail "service.replicas is over 1, but only one service can use SQLite. Set database.urlSecret to use PostgreSQL." }}
{{- end }}
{{- if not (or .Values.storage.volume.enabled .Values.storage.s3.url) }}
{{- fail "The nodes have no storage to share. Set storage.volume.enabled or storage.s3.url." }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- fail "ingress.enabled needs ingress.host." }}
{{- end }}
{{- if and .Values.monitoring.serviceMonitor.enabled (not .Values.monitoring.serviceMonitor.tokenSecret) }}
{{- fail "monitoring.serviceMonitor.enabled needs monitoring.serviceMonitor.tokenSecret, as /metrics takes a token." }}
{{- end }}
{{- $groups := 0 }}
{{- range .Values.workerGroups }}{{ if kindIs "map" . }}{{ $groups = add1 $groups }}{{ end }}{{ end }}
{{- if not $groups }}
{{- fail "workerGroups is empty, so no job could train." }}
{{- end }}
{{- end }}

{{- define "everstep.checkGroup" -}}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "workerGroups.%s has minReplicas %v, which is over its maxReplicas, %v." .name .minReplicas .maxReplicas) }}
{{- end }}
{{- if ge (include "everstep.mebibytes" .sharedMemory | int) (include "everstep.mebibytes" .memory | int) }}
{{- fail (printf "workerGroups.%s has sharedMemory %s, which must be less than its memory, %s." .name .sharedMemory .memory) }}
{{- end }}
{{- if and .hostNetwork (not .onePerMachine) }}
{{- fail (printf "workerGroups.%s has hostNetwork, so two of its pods on a machine would want the same ports. Set onePerMachine." .name) }}
{{- end }}
{{- range $name := list "cpu" "memory" "nvidia.com/gpu" }}
{{- if hasKey $.extraResources $name }}
{{- fail (printf "workerGroups.%s has %s in extraResources. Set the group's cpus, memory or gpus instead." $.name $name) }}
{{- end }}
{{- end }}
{{- if and .accelerator (not .gpus) }}
{{- fail (printf "workerGroups.%s has the accelerator %s, but no gpus." .name .accelerator) }}
{{- end }}
{{- end }}

{{- define "everstep.mebibytes" -}}
{{ mul (regexFind "[0-9]+" .) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .)) }}
{{- end }}
