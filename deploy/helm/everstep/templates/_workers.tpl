{{- define "everstep.groupLabels" -}}
{{- $labels := dict "ray.io/market-type" (ternary "spot" "on-demand" .spot) }}
{{- with .accelerator }}{{ $_ := set $labels "ray.io/accelerator-type" . }}{{ end }}
{{- mergeOverwrite $labels .labels | toJson }}
{{- end }}

{{/* Takes a group's values. */}}
{{- define "everstep.usualTolerations" -}}
{{- if .gpus }}
- {key: nvidia.com/gpu, operator: Exists}
- {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
{{- end }}
{{- if .spot }}
- {key: kubernetes.azure.com/scalesetpriority, operator: Equal, value: spot, effect: NoSchedule}
- {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
{{- end }}
{{- end }}

{{/* Takes the root, and a group's values with its defaults, its name and its replicas. */}}
{{- define "everstep.workerGroup" -}}
{{- $ := first . }}
{{- $group := last . }}
{{- $image := printf "%s:%s-%s" $.Values.image.repository (include "everstep.tag" $) (empty $group.gpus | ternary "cpu" "cuda") }}
{{- $limits := merge (dict "memory" $group.memory) $group.rdmaResources $group.extraResources }}
{{- if $group.gpus }}
{{- $_ := set $limits "nvidia.com/gpu" $group.gpus }}
{{- end }}
{{- $_ := set $group "tolerations" (concat $group.tolerations (include "everstep.usualTolerations" $group | fromYamlArray) | default list) }}
{{- if $group.onePerMachine }}
{{- $affinity := deepCopy $group.affinity }}
{{- $rule := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $workers := dict "matchLabels" (include "everstep.labelsOf" (list $ "worker") | fromYaml) }}
{{- $terms := append (dig "podAntiAffinity" $rule list $affinity) (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $workers) }}
{{- $_ = set $group "affinity" (mergeOverwrite $affinity (dict "podAntiAffinity" (dict $rule $terms))) }}
{{- end }}
{{- $env := dict "NCCL_SOCKET_IFNAME" $group.networkInterface "GLOO_SOCKET_IFNAME" $group.networkInterface "NCCL_DEBUG" "WARN" }}
{{- /* SIGTERM comes after preStop, which has done the waiting. */}}
{{- $_ = set $env "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" "3" -}}
groupName: {{ quote $group.name }}
replicas: {{ int $group.replicas }}
minReplicas: {{ int $group.minReplicas }}
maxReplicas: {{ int $group.maxReplicas }}
labels: {{ include "everstep.groupLabels" $group }}
rayStartParams:
  {{- include "everstep.rayStartParams" $ | nindent 2 }}
  num-cpus: {{ int $group.cpus | quote }}
  num-gpus: {{ int $group.gpus | quote }}
  labels-file: /tmp/node-labels.json
template:
  metadata:
    labels: {{ include "everstep.podLabels" (list $ "worker" $group) }}
    annotations: {{ toJson $group.podAnnotations }}
  spec:
    {{- include "everstep.pod" $ | nindent 4 }}
    {{- include "everstep.placement" $group | nindent 4 }}
    serviceAccountName: {{ include "everstep.name" $ }}-worker
    automountServiceAccountToken: false
    restartPolicy: Never
    {{- with $group.runtimeClassName }}
    runtimeClassName: {{ quote . }}
    {{- end }}
    terminationGracePeriodSeconds: {{ int $group.graceSeconds }}
    {{- if $group.hostNetwork }}
    hostNetwork: true
    dnsPolicy: ClusterFirstWithHostNet
    {{- end }}
    initContainers:
      - name: node-labels
        image: {{ $image }}
        {{- include "everstep.container" $ | nindent 8 }}
        command: [python, /etc/everstep/node_labels.py, /tmp/node-labels.json]
        args: {{ toJson $.Values.ray.nodeLabels }}
        env:
          - name: NODE_NAME
            valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          - {name: ACCOUNT_FOLDER, value: /run/account}
        resources:
          requests: {cpu: 100m, memory: 64Mi}
          limits: {memory: 64Mi}
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
          - {name: files, mountPath: /etc/everstep}
          {{- if $.Values.ray.nodeLabels }}
          - {name: account, mountPath: /run/account}
          {{- end }}
    containers:
      - name: ray
        image: {{ $image }}
        {{- include "everstep.container" $ | nindent 8 }}
        {{- include "everstep.rayProbes" 6380 | nindent 8 }}
        lifecycle:
          preStop:
            exec:
              command:
                - everstep
                - leave
                - --ray-address={{ include "everstep.rayAddress" $ }}
                - --timeout={{ sub $group.graceSeconds 10 }}
        # No CPU limit: one throttled rank would hold up all the others.
        resources:
          requests: {{ merge (dict "cpu" $group.cpus) $limits | toJson }}
          limits: {{ toJson $limits }}
        env:
          {{- include "everstep.env" (list $ (mergeOverwrite $env $.Values.env $group.env)) | nindent 10 }}
        volumeMounts:
          {{- include "everstep.mounts" $ | nindent 10 }}
    volumes:
      {{- include "everstep.volumes" (list $ $group.sharedMemory) | nindent 6 }}
      - {name: files, configMap: {name: {{ include "everstep.name" $ }}-files}}
      {{- if $.Values.ray.nodeLabels }}
      # For the init container alone, so that trainers cannot call Kubernetes.
      - name: account
        projected:
          sources:
            - serviceAccountToken: {path: token, expirationSeconds: 600}
            - configMap: {name: kube-root-ca.crt}
      {{- end }}
{{- end }}
