# A cluster that other teams use too: Kueue admits the RayCluster, at a fixed size, into a pool of machines.
image:
  repository: your-team/everstep
ray:
  autoscaling: {enabled: false}
  clusterLabels: {kueue.x-k8s.io/queue-name: training}
workerGroups:
  gpu:
    minReplicas: 4
    schedulerName: default-scheduler
    podLabels: {team: research}
    extraResources: {ephemeral-storage: 500Gi}
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            - matchExpressions:
                - {key: pool, operator: In, values: [research]}
