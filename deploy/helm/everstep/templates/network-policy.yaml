{{- if .Values.networkPolicy.enabled }}
# Ray, gloo and NCCL use any port, and each service is a Ray node too.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "everstep.metadata" (list . "-own-pods") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "everstep.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "everstep.labels" . | nindent 14 }}
        {{- range .Values.networkPolicy.nodeCidrs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "everstep.metadata" (list . "-api") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "everstep.labelsOf" (list . "service") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8470}]
      {{- with .Values.networkPolicy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
