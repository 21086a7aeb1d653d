# Adds pods when workers are over 70% busy, which CPU use misses for an app that waits on I/O.
# It needs the metric in the custom metrics API. The rule for prometheus-adapter is:
#
#   - seriesQuery: fpm_utilisation_ratio{namespace!="",pod!=""}
#     resources: {template: "<<.Resource>>"}
#     metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: web
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: {name: fpm_utilisation_ratio}
        target: {type: AverageValue, averageValue: 700m}
