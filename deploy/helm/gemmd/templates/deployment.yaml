{{- $secrets := include "gemmd.secrets" . | fromYaml }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if eq .Values.backend "cuda" }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.gpuResource 1)) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gemmd.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- include "gemmd.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "gemmd.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The last five seconds are for giving the GPU back.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.drainSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gemmd
          image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "gemmd.args" . | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9464
          # The kubelet's gRPC probe cannot speak TLS. The metrics port needs neither that nor a token.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          # Patient, because a restart loses the buffers.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.shutdown.delaySeconds }}
          lifecycle:
            preStop:
              sleep:
                seconds: {{ . }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # No subPath: the kubelet does not update such mounts.
          volumeMounts:
            - name: tmp
              mountPath: /tmp
            {{- range $folder, $_ := $secrets }}
            - name: {{ $folder }}
              mountPath: /etc/gemmd/{{ $folder }}
              readOnly: true
            {{- end }}
            {{- if .Values.weights.volume }}
            - name: weights
              mountPath: /weights
              readOnly: true
            {{- end }}
      volumes:
        # For the code that the driver compiles on GPUs newer than Blackwell.
        - name: tmp
          emptyDir: {}
        {{- range $folder, $secret := $secrets }}
        - name: {{ $folder }}
          secret:
            secretName: {{ quote $secret }}
            defaultMode: 288  # 0440
        {{- end }}
        {{- with .Values.weights.volume }}
        - name: weights
          {{- include "gemmd.readOnlyVolume" . | nindent 10 }}
        {{- end }}
      {{- range $key := list "imagePullSecrets" "runtimeClassName" "priorityClassName" "nodeSelector" "affinity" "topologySpreadConstraints" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
