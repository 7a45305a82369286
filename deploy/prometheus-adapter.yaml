# Helm values for prometheus-adapter: they give the autoscaler each pod's queue depth and its front
# ends' utilization. Each gauge is an instant's reading, so a minute of them is averaged.
rules:
  custom:
    - seriesQuery: '{__name__=~"ssdserve_queued_images|ssdserve_frontend_utilization",namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
