{{- include "everstep.check" . }}
{{- $service := .Values.service }}
{{- $postgres := .Values.database.urlSecret }}
{{- $scheme := empty $service.tlsSecret | ternary "HTTP" "HTTPS" }}
{{- $storage := .Values.storage }}
{{- $env := dict "EVERSTEP_HOME" "/var/lib/everstep/home" }}
{{- $_ := set $env "EVERSTEP_USERS_FOLDER" ($storage.s3.url | default (print $storage.volume.mountPath "/users")) }}
{{- with $storage.roots }}{{ $_ = set $env "EVERSTEP_ROOTS" (join " " .) }}{{ end }}
{{- with $storage.readRoots }}{{ $_ = set $env "EVERSTEP_READ_ROOTS" (join " " .) }}{{ end }}
{{- $gpuGroups := list }}
{{- $cpuGroups := list }}
{{- range $own := .Values.workerGroups }}
{{- if kindIs "map" $own }}
{{- $group := deepCopy $.Values.workerDefaults }}
{{- range $field, $value := $own }}{{ $_ = set $group $field $value }}{{ end }}
{{- $labels := include "everstep.groupLabels" $group | fromJson }}
{{- $shape := dict "devices" (int ($group.gpus | default $group.cpus)) "max_nodes" (int $group.maxReplicas) "labels" $labels }}
{{- if $group.gpus }}{{ $gpuGroups = append $gpuGroups $shape }}{{ else }}{{ $cpuGroups = append $cpuGroups $shape }}{{ end }}
{{- end }}
{{- end }}
{{- $_ = set $env "EVERSTEP_WORKER_GROUPS" ($gpuGroups | default $cpuGroups | toJson) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "everstep.metadata" (list . "") | nindent 2 }}
spec:
  replicas: {{ include "everstep.replicas" . }}
  {{- if $postgres }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  {{- else }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "everstep.labelsOf" (list . "service") | nindent 6 }}
  template:
    metadata:
      labels: {{ include "everstep.podLabels" (list . "service" $service) }}
    spec:
      {{- include "everstep.pod" . | nindent 6 }}
      {{- include "everstep.placement" $service | nindent 6 }}
      serviceAccountName: {{ include "everstep.name" . }}-service
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "everstep.labelsOf" (list . "service") | nindent 14 }}
      containers:
        - name: service
          image: {{ include "everstep.serviceImage" . }}
          {{- include "everstep.container" . | nindent 10 }}
          command: [everstep, serve]
          args:
            - --host=0.0.0.0
            - --ray-address={{ include "everstep.rayAddress" . }}
            - --join-as-node
            {{- if $gpuGroups }}
            - --gpus-only
            {{- end }}
            {{- if $service.tlsSecret }}
            - --tls-cert=/etc/everstep-tls/tls.crt
            - --tls-key=/etc/everstep-tls/tls.key
            {{- end }}
          ports:
            - {name: api, containerPort: 8470}
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          # Requests still come until every proxy has heard that the pod is ending.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson $service.resources }}
          env:
            {{- include "everstep.env" (list . $env) | nindent 12 }}
            - name: EVERSTEP_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "everstep.secretName" . | quote }}, key: admin-token}}
            - name: EVERSTEP_SECRET_KEY
              valueFrom: {secretKeyRef: {name: {{ include "everstep.secretName" . | quote }}, key: secret-key}}
            {{- if $postgres }}
            {{- include "everstep.databaseEnv" . | nindent 12 }}
            {{- end }}
            {{- with $service.webhooksSecret }}
            - name: EVERSTEP_WEBHOOKS
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: urls}}
            - name: EVERSTEP_WEBHOOK_SECRET
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: signing-key, optional: true}}
            {{- end }}
          volumeMounts:
            {{- include "everstep.mounts" . | nindent 12 }}
            - {name: state, mountPath: /var/lib/everstep}
            {{- if $service.tlsSecret }}
            - {name: tls, mountPath: /etc/everstep-tls}
            {{- end }}
      volumes:
        {{- include "everstep.volumes" (list . "256Mi") | nindent 8 }}
        {{- if $postgres }}
        - {name: state, emptyDir: {}}
        {{- else }}
        - {name: state, persistentVolumeClaim: {claimName: {{ include "everstep.name" . }}-state}}
        {{- end }}
        {{- with $service.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "everstep.metadata" (list . "") | nindent 2 }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "everstep.labelsOf" (list . "service") | nindent 4 }}
  ports:
    - {name: api, port: 8470, targetPort: api, appProtocol: {{ lower $scheme }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "everstep.metadata" (list . "") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "everstep.labelsOf" (list . "service") | nindent 6 }}
