# Runs an image built from ../docker/Dockerfile. autoscaler.yaml sets the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels: {app: web}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: web}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9100"
    spec:
      # More than stop_delay plus process_control_timeout.
      terminationGracePeriodSeconds: 45
      containers:
        - name: web
          image: myproject:1.0
          args:
            - myproject.wsgi:application
            - --workers=4
            - -o
            - stop_delay=10s
            - -o
            - process_control_timeout=30s
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9100}
          # Allows the 120 s of pm.start_timeout.
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            failureThreshold: 65
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            failureThreshold: 2
          # The master answers, so busy workers never get a pod restarted.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Large request bodies are spooled here.
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  selector: {app: web}
  ports:
    - {name: http, port: 80, targetPort: http}
