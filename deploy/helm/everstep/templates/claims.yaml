{{/* Takes the root, what follows the release's name, the access mode and the volume's values. */}}
{{- define "everstep.claim" }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "everstep.metadata" (slice . 0 2) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ index . 2 }}]
  resources:
    requests: {storage: {{ (last .).size }}}
  {{- with (last .).storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}

{{- if not .Values.database.urlSecret }}
{{- include "everstep.claim" (list . "-state" "ReadWriteOnce" .Values.database.volume) }}
{{- end }}
{{- if .Values.ray.head.volume.enabled }}
{{- include "everstep.claim" (list . "-head" "ReadWriteOnce" .Values.ray.head.volume) }}
{{- end }}
{{- if and .Values.storage.volume.enabled (not .Values.storage.volume.existingClaim) }}
{{- include "everstep.claim" (list . "-shared" "ReadWriteMany" .Values.storage.volume) }}
{{- end }}
