# Prometheus alert rules: name this file in `rule_files`, or make it a PrometheusRule's `spec`.
groups:
  - name: ssdserve
    rules:
      - alert: SsdserveDown
        # Whatever the job's name: a target that gave our metrics within the hour, and has stopped.
        expr: (up and on (job, instance) last_over_time(ssdserve_workers[1h])) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer on its metrics port."
      - alert: SsdserveNoWorker
        expr: ssdserve_workers == 0
        for: 10m # a first start compiles the kernels
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no worker. Its log says why."
      - alert: SsdserveRestarting
        expr: sum by (instance, process) (increase(ssdserve_restarts_total[15m])) > 2
        labels: { severity: warning }
        annotations:
          summary: "A {{ $labels.process }} of {{ $labels.instance }} keeps dying. Look for `died:` in its log."
      - alert: SsdserveFailing
        expr: >-
          sum by (instance) (rate(ssdserve_requests_total{code=~"internal|unavailable|out_of_memory|deadline_exceeded"}[5m]))
          / sum by (instance) (rate(ssdserve_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."
      - alert: SsdserveOverloaded
        expr: >-
          sum by (instance) (rate(ssdserve_requests_total{code="overloaded"}[5m]))
          / sum by (instance) (rate(ssdserve_requests_total[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of its requests."
      - alert: SsdserveFrontEndsBusy
        expr: avg_over_time(ssdserve_frontend_utilization[5m]) > 0.85
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The front ends of {{ $labels.instance }} need more cores, or more replicas."
      - alert: SsdserveSlow
        expr: >-
          histogram_quantile(0.99, sum by (model, version, le) (rate(ssdserve_model_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in a hundred to {{ $labels.model }}{{ with $labels.version }}@{{ . }}{{ end }} takes {{ $value | humanizeDuration }}."
      - alert: SsdserveBadImages
        expr: >-
          sum by (model, version) (rate(ssdserve_failed_images_total[15m]))
          / sum by (model, version) (rate(ssdserve_images_total[15m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the images sent to {{ $labels.model }}{{ with $labels.version }}@{{ . }}{{ end }} fail."
      - alert: SsdserveReloadFailed
        expr: ssdserve_load_failures > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The last reload of {{ $labels.instance }} failed. Its log says why."
