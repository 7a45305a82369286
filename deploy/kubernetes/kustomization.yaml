apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
images:
  - name: ssdserve
    newName: registry.example.com/ssdserve # where you pushed the image that the Dockerfile builds
    newTag: 0.3.0
