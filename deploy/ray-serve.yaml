# serve run deploy/ray-serve.yaml
# Every node needs ssdserve installed with its `ray` extra, and SSDSERVE_TOKEN in Ray's environment.
proxy_location: EveryNode
grpc_options:
  port: 50051
  grpc_servicer_functions:
    - ssdserve.proto.detector_pb2_grpc.add_DetectorServicer_to_server
applications:
  - name: ssdserve
    import_path: ssdserve.server.ray_serve:application
    args:
      model: ssd_mobilenet_v1_coco # a catalogue name, or a path that every node has
      use_gpu: "yes" # a replica for each GPU of the cluster; with "no", also set `replicas`
