{{- /* If it fails, the upgrade stops before any pod is replaced. On SQLite, the service migrates as it starts. */}}
{{- if .Values.database.urlSecret }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "everstep.metadata" (list . "-migration") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{ include "everstep.podLabels" (list . "migration" .Values.service) }}
    spec:
      {{- include "everstep.pod" . | nindent 6 }}
      {{- include "everstep.placement" .Values.service | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: migration
          image: {{ include "everstep.serviceImage" . }}
          {{- include "everstep.container" . | nindent 10 }}
          command: [everstep, migrate]
          resources: {{ toJson .Values.service.resources }}
          env:
            {{- include "everstep.databaseEnv" . | nindent 12 }}
            {{- range $name, $value := merge (dict "HOME" "/tmp") .Values.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
