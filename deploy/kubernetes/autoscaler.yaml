# Needs the custom metrics API: Prometheus, and prometheus-adapter with the rule in
# ../prometheus-adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: ssdserve
  labels:
    app.kubernetes.io/name: ssdserve
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: ssdserve
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: ssdserve_queued_images
        target:
          type: AverageValue
          averageValue: "128" # two full batches: beyond them, images wait for the card
    # When the front ends' cores are the limit, calls wait inside gRPC and that queue stays short.
    - type: Pods
      pods:
        metric:
          name: ssdserve_frontend_utilization
        target:
          type: AverageValue
          averageValue: 650m
  behavior:
    scaleUp:
      policies:
        - type: Pods
          value: 2
          periodSeconds: 60
    scaleDown:
      stabilizationWindowSeconds: 300
