apiVersion: apps/v1
kind: Deployment
metadata:
  name: ssdserve
  labels:
    app.kubernetes.io/name: ssdserve
spec:
  # No `replicas`: the autoscaler owns the count.
  selector:
    matchLabels:
      app.kubernetes.io/name: ssdserve
  strategy:
    # An update warms a new pod before it drains an old one, so it needs one spare GPU.
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ssdserve
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      # Services would set variables such as SSDSERVE_PORT=tcp://..., which the server reads.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # the pause below, --drain-timeout, and some to spare
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: ssdserve
          image: ssdserve # kustomization.yaml names the registry
          args:
            - serve
            - --host=0.0.0.0
            - --port=50051
            - --http-port=8080
            - --metrics-port=9090
            - --use-gpu=yes
            - --drain-timeout=25
            # Clients read DNS again only when a connection ends; this lets them find new pods.
            - --max-connection-age=60
          env:
            - name: SSDSERVE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: ssdserve
                  key: token
          ports:
            - name: grpc
              containerPort: 50051
            - name: http
              containerPort: 8080
            - name: metrics
              containerPort: 9090
          # No `requests`: Kubernetes sets them to the limits, so the two cannot disagree.
          resources:
            limits:
              # This fits an 8-vCPU node beside its system pods. It sets the number of front ends.
              cpu: "6"
              memory: 16Gi # sets their memory budgets
              nvidia.com/gpu: 1
          # The first start fetches the model and compiles the kernels.
          startupProbe:
            grpc:
              port: 50051
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc:
              port: 50051
            periodSeconds: 2
            timeoutSeconds: 2
          # `liveness` stays SERVING while the server replaces a worker by itself.
          livenessProbe:
            grpc:
              port: 50051
              service: liveness
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Keeps serving until the pod's address has left DNS.
            preStop:
              sleep:
                seconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /var/cache/ssdserve
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
