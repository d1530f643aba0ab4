image:
  # Required: no image is published. It holds TAG-cpu and TAG-cuda, the two targets of docker/Dockerfile.
  repository: ""
  # Default: the chart's appVersion. A change replaces every pod.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret with the keys admin-token, secret-key and auth_token (Ray's). Default: the chart makes one, and keeps it.
existingSecret: ""

database:
  # A Secret that holds a postgresql:// URL. Default: SQLite, on the volume below.
  urlSecret: ""
  urlKey: url
  volume:
    size: 20Gi
    storageClass: ""

# Where users' uploads and runs go: the bucket if there is one, or else the volume.
storage:
  volume:
    enabled: true
    # It must be ReadWriteMany. Default: the chart makes one, and keeps it.
    existingClaim: ""
    size: 1Ti
    storageClass: ""
    mountPath: /shared
  s3:
    url: ""
    endpoint: ""
    region: ""
    # With the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For a cloud role, use serviceAccountAnnotations.
    credentialsSecret: ""
  # Further folders or URLs that jobs may write or read. Each may hold {user}.
  roots: []
  readRoots: []

# For the service, the head and the workers.
env: {}
extraVolumes: []
extraVolumeMounts: []
serviceAccountAnnotations: {}
# The pods' user and group. The image has an account for 1000.
userId: 1000

service:
  # auto: two on PostgreSQL, and one on SQLite.
  replicas: auto
  # Replaces image.tag for the service alone, so that Ray's pods stay.
  imageTag: ""
  type: ClusterIP
  # A kubernetes.io/tls Secret, with which the service itself speaks HTTPS.
  tlsSecret: ""
  # A Secret with the key urls (space-separated) and, to sign deliveries, signing-key.
  webhooksSecret: ""
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  schedulerName: ""
  podLabels: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the API, Prometheus among them. Default: all.
  apiFrom: []
  # The addresses of machines whose workers have hostNetwork. No pod selector matches those.
  nodeCidrs: []

monitoring:
  serviceMonitor:
    enabled: false
    # A Secret whose key `token` is a viewer's token. It may be made after the install.
    tokenSecret: ""
    interval: 30s
  # A PrometheusRule.
  alerts: false
  # A ConfigMap, which Grafana's sidecar loads.
  board: false
  # For all three, so that your Prometheus selects them.
  labels: {}

ray:
  # Of the RayCluster, such as kueue.x-k8s.io/queue-name.
  clusterLabels: {}
  clusterAnnotations: {}
  autoscaling:
    # Without it, each group has minReplicas pods.
    enabled: true
    idleSeconds: 300
  # A node that cannot reach the head for this long ends, and its pod is replaced.
  # auto: 900 with the head's volume, which must move to another machine in that time, and 30 without.
  headTimeoutSeconds: auto
  # Labels that each worker copies from its Kubernetes node to Ray. With none, the chart needs no ClusterRole.
  nodeLabels:
    - topology.kubernetes.io/zone
    - topology.kubernetes.io/rack
    - everstep.io/rack
  head:
    # Keeps Ray's state (GCS fault tolerance), so that a new head takes over the workers and no step is lost.
    volume:
      enabled: true
      size: 10Gi
      storageClass: ""
    # In an upgrade, the controllers on the head have this long to save their jobs.
    graceSeconds: 300
    resources:
      requests: {cpu: "2", memory: 8Gi}
      limits: {memory: 8Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}
    priorityClassName: ""
    schedulerName: ""
    podLabels: {}

# A group takes from here each field that it does not set.
workerDefaults:
  minReplicas: 0
  maxReplicas: 8
  # All of a machine's, as a TP group cannot span pods. With 0, the pods have the CPU image.
  gpus: 8
  # Ray's name for the GPU, such as H100, by which the autoscaler picks a group for a job's resources.gpu.
  accelerator: ""
  # On a cluster with no GPUs, each is one device.
  cpus: 64
  # Snapshots may use 80% of it on a machine with GPUs.
  memory: 512Gi
  # /dev/shm, for NCCL. What is used of it counts toward `memory`.
  sharedMemory: 8Gi
  spot: false
  # The time to finish a step and move or save the state, when the pod is evicted.
  graceSeconds: 300
  onePerMachine: true
  # Where NVIDIA's container runtime is not the default, as under k3s.
  runtimeClassName: ""
  # For gloo, and for NCCL's sockets.
  networkInterface: eth0
  # Resources of an RDMA device plugin, such as {rdma/ib: 1}.
  rdmaResources: {}
  # Further resources, each both requested and a limit, such as {ephemeral-storage: 500Gi, hugepages-2Mi: 5Gi}.
  extraResources: {}
  # The machine's own network. It needs the privileged Pod Security Standard, and networkPolicy.nodeCidrs.
  hostNetwork: false
  # NCCL's settings, for one.
  env: {}
  # Ray labels, which jobs may require and the autoscaler knows.
  labels: {}
  podAnnotations: {}
  nodeSelector: {}
  # Beside those of the usual taints of GPU and spot machines.
  tolerations: []
  affinity: {}
  priorityClassName: ""
  schedulerName: ""
  podLabels: {}

# Set a group to null to remove it.
workerGroups:
  gpu:
    minReplicas: 1
