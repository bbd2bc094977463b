{{/* Short enough to take "-headless" within a DNS label. */}}
{{- define "gemmd.name" -}}
{{- $name := contains "gemmd" .Release.Name | ternary .Release.Name (print .Release.Name "-gemmd") -}}
{{- $name | trunc 54 | trimSuffix "-" -}}
{{- end -}}

{{- define "gemmd.selector" -}}
app.kubernetes.io/name: gemmd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "gemmd.labels" -}}
{{ include "gemmd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ print .Chart.Name "-" .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* An object's metadata. Takes the root context, and optionally a suffix and more labels. */}}
{{- define "gemmd.metadata" -}}
name: {{ include "gemmd.name" .root }}{{ .suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (include "gemmd.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{/* The server's flags, as a YAML list. */}}
{{- define "gemmd.args" -}}
{{- $ipv6 := eq .Values.ipFamily "IPv6" -}}
- --listen={{ $ipv6 | ternary "[::]" "0.0.0.0" }}:50051
- --metrics_listen={{ $ipv6 | ternary "[::]" "0.0.0.0" }}:9464
- --advertise_address={{ $ipv6 | ternary "[$(POD_IP)]" "$(POD_IP)" }}:50051
- --backend={{ .Values.backend }}
- --log_format={{ .Values.logFormat }}
- --max_connection_age={{ .Values.maxConnectionAge }}
- --drain_timeout={{ int .Values.shutdown.drainSeconds }}s
{{- if .Values.tls.secret }}
- --tls_cert=/etc/gemmd/tls/tls.crt
- --tls_key=/etc/gemmd/tls/tls.key
{{- end }}
{{- if .Values.tls.clientCaSecret }}
- --tls_client_ca=/etc/gemmd/client-ca/ca.crt
{{- end }}
{{- if .Values.auth.tokensSecret }}
- --tokens_file=/etc/gemmd/tokens/tokens
{{- end }}
{{- with .Values.auth.operators }}
- {{ print "--operators=" (join "," .) | quote }}
{{- end }}
{{- if .Values.auth.allowUnauthenticated }}
- --allow_unauthenticated
{{- end }}
{{- if .Values.weights.volume }}
- {{ print "--preload=/weights/" .Values.weights.path | trimSuffix "/" | quote }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end -}}

{{/* The Secrets to mount, by their folder under /etc/gemmd. */}}
{{- define "gemmd.secrets" -}}
{{- with .Values.tls.secret }}
tls: {{ quote . }}
{{- end }}
{{- with .Values.tls.clientCaSecret }}
client-ca: {{ quote . }}
{{- end }}
{{- with .Values.auth.tokensSecret }}
tokens: {{ quote . }}
{{- end }}
{{- end -}}

{{/* A volume's source, marked read-only. A read-only mount is not enough: the kubelet gives every
file of a writable source to the pod's fsGroup. The kinds in the list have no such field, and are
either the pod's own or never touched. */}}
{{- define "gemmd.readOnlyVolume" -}}
{{- $exempt := list "configMap" "downwardAPI" "emptyDir" "ephemeral" "gitRepo" "hostPath" "image" "projected" "secret" }}
{{- $volume := deepCopy . }}
{{- range $kind, $source := $volume }}
{{- if and (kindIs "map" $source) (not (has $kind $exempt)) }}
{{- $_ := set $source "readOnly" true }}
{{- end }}
{{- end }}
{{- toYaml $volume }}
{{- end }}
