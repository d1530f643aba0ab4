{{- define "everstep.rayStartParams" -}}
node-ip-address: $POD_IP
node-manager-port: "6380"
# Only small messages pass through it. By default it would take 30% of the memory.
object-store-memory: "104857600"
{{- end }}

{{/*
Takes the port that shows readiness. KubeRay's own probes ask a server that only ray[default] has.
A raylet that was drained leaves `ray start` running, so liveness asks the raylet.
*/}}
{{- define "everstep.rayProbes" -}}
startupProbe: {tcpSocket: {port: 6380}, periodSeconds: 2, failureThreshold: 150}
readinessProbe: {tcpSocket: {port: {{ . }}}, periodSeconds: 5, timeoutSeconds: 5}
livenessProbe: {tcpSocket: {port: 6380}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}

{{- define "everstep.headGroup" -}}
{{- $head := .Values.ray.head -}}
rayStartParams:
  {{- include "everstep.rayStartParams" . | nindent 2 }}
  num-cpus: "0"
  num-gpus: "0"
  include-dashboard: "false"
  no-monitor: "true"
template:
  metadata:
    labels: {{ include "everstep.podLabels" (list . "head" $head) }}
    annotations:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      karpenter.sh/do-not-disrupt: "true"
  spec:
    {{- include "everstep.pod" . | nindent 4 }}
    {{- include "everstep.placement" $head | nindent 4 }}
    serviceAccountName: {{ include "everstep.name" . }}-head
    automountServiceAccountToken: {{ .Values.ray.autoscaling.enabled }}
    restartPolicy: Never
    terminationGracePeriodSeconds: {{ int $head.graceSeconds }}
    containers:
      - name: ray
        image: {{ .Values.image.repository }}:{{ include "everstep.tag" . }}-cpu
        {{- include "everstep.container" . | nindent 8 }}
        {{- include "everstep.rayProbes" 6379 | nindent 8 }}
        ports:
          - {name: gcs-server, containerPort: 6379}
        resources: {{ toJson $head.resources }}
        env:
          {{- /* On SIGTERM, Ray waits this long for the controllers to end. */}}
          {{- $env := dict "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" (sub $head.graceSeconds 10) }}
          {{- if $head.volume.enabled }}
          {{- $_ := set $env "RAY_gcs_storage" "rocksdb" }}
          {{- /* Another image may have another Ray, which need not read this one's state. */}}
          {{- $_ = set $env "RAY_gcs_storage_path" (print "/var/lib/ray/" (include "everstep.tag" .)) }}
          {{- end }}
          {{- include "everstep.env" (list . $env) | nindent 10 }}
        volumeMounts:
          {{- include "everstep.mounts" . | nindent 10 }}
          - name: files
            mountPath: /home/everstep/ray_bootstrap_config.yaml
            subPath: ray_bootstrap_config.yaml
          {{- if $head.volume.enabled }}
          - {name: gcs, mountPath: /var/lib/ray}
          {{- end }}
    volumes:
      {{- include "everstep.volumes" (list . "256Mi") | nindent 6 }}
      - {name: files, configMap: {name: {{ include "everstep.name" . }}-files}}
      {{- if $head.volume.enabled }}
      - {name: gcs, persistentVolumeClaim: {claimName: {{ include "everstep.name" . }}-head}}
      {{- end }}
{{- end }}
