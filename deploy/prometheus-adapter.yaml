# Helm values for prometheus-adapter: they give the autoscaler each pod's queue depth. The gauge
# is an instant's reading, so a minute of them is averaged.
rules:
  custom:
    - seriesQuery: ssdserve_queued_images{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
