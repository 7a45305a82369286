# Headless, so that its name gives every ready pod's address and a client balances its calls.
# Behind a cluster IP, each long-lived gRPC connection would stay with one pod.
apiVersion: v1
kind: Service
metadata:
  name: ssdserve
  labels:
    app.kubernetes.io/name: ssdserve
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: ssdserve
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
    - name: http
      port: 8080
      targetPort: http
