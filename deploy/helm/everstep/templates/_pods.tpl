{{/* What the pods have in common. */}}

{{- define "everstep.pod" -}}
# Kubernetes would set variables such as EVERSTEP_PORT.
enableServiceLinks: false
# The pause process then reaps orphans, which Ray does not.
shareProcessNamespace: true
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int .Values.userId }}
  runAsGroup: {{ int .Values.userId }}
  fsGroup: {{ int .Values.userId }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "everstep.container" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the values of a role. */}}
{{- define "everstep.placement" -}}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
{{- range $field, $value := pick . "affinity" "priorityClassName" "schedulerName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root, a component and the values of its role. The chart's own labels win, as selectors need them. */}}
{{- define "everstep.podLabels" -}}
{{ merge (include "everstep.labelsOf" (initial .) | fromYaml) (last .).podLabels | toJson }}
{{- end }}

{{/* Takes the root and the role's own variables. */}}
{{- define "everstep.env" -}}
{{- $ := first . }}
{{- $own := last . }}
{{- $env := dict "HOME" "/home/everstep" "USER" "everstep" "EVERSTEP_CACHE" "/home/everstep/cache" }}
{{- $_ := set $env "RAY_AUTH_MODE" "token" }}
{{- $_ = set $env "RAY_USAGE_STATS_ENABLED" "0" }}
{{- /* It would kill an agent for holding snapshots. */}}
{{- $_ = set $env "RAY_memory_monitor_refresh_ms" "0" }}
{{- /* At Ray's 15, any busy process would starve agents and trainers. */}}
{{- $_ = set $env "RAY_worker_niceness" "0" }}
{{- $timeout := toString $.Values.ray.headTimeoutSeconds }}
{{- if eq $timeout "auto" }}{{ $timeout = ternary 900 30 $.Values.ray.head.volume.enabled }}{{ end }}
{{- $_ = set $env "RAY_gcs_rpc_server_reconnect_timeout_s" (int $timeout) }}
{{- /* Nothing reads these without Ray's dashboard. */}}
{{- $_ = set $env "RAY_task_events_report_interval_ms" "0" }}
{{- $_ = set $env "RAY_enable_metrics_collection" "false" }}
{{- $_ = set $env "RAY_event_stats" "false" }}
{{- with $.Values.storage.s3.endpoint }}{{ $_ = set $env "AWS_ENDPOINT_URL" . }}{{ end }}
{{- with $.Values.storage.s3.region }}{{ $_ = set $env "AWS_DEFAULT_REGION" . }}{{ end -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- name: RAY_AUTH_TOKEN
  valueFrom: {secretKeyRef: {name: {{ include "everstep.secretName" $ | quote }}, key: auth_token}}
{{- with $.Values.storage.s3.credentialsSecret }}
- name: AWS_ACCESS_KEY_ID
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: AWS_ACCESS_KEY_ID}}
- name: AWS_SECRET_ACCESS_KEY
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: AWS_SECRET_ACCESS_KEY}}
{{- end }}
{{- range $name, $value := mergeOverwrite $env $.Values.env $own }}
- {name: {{ quote $name }}, value: {{ quote $value }}}
{{- end }}
{{- end }}

{{- define "everstep.databaseEnv" -}}
- name: EVERSTEP_DB
  valueFrom: {secretKeyRef: {name: {{ quote .Values.database.urlSecret }}, key: {{ quote .Values.database.urlKey }}}}
{{- end }}

{{- define "everstep.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: home, mountPath: /home/everstep}
- {name: shm, mountPath: /dev/shm}
{{- if .Values.storage.volume.enabled }}
- {name: shared, mountPath: {{ quote .Values.storage.volume.mountPath }}}
{{- end }}
{{- range .Values.extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes the root and the size of /dev/shm. */}}
{{- define "everstep.volumes" -}}
{{- $ := first . -}}
- {name: tmp, emptyDir: {}}
- {name: home, emptyDir: {}}
- {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ last . }}}}
{{- with $.Values.storage.volume }}
{{- if .enabled }}
- name: shared
  persistentVolumeClaim:
    claimName: {{ .existingClaim | default (print (include "everstep.name" $) "-shared") | quote }}
{{- end }}
{{- end }}
{{- range $.Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
