# Three replicas behind HAProxy. Set the image and the sizes, and then:
#
#     kubectl create configmap reckv-proxy --from-file deploy/haproxy.cfg
#     kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: reckv
data:
  reckv.yaml: |
    host: 0.0.0.0
    http_port: 8000
    grpc_port: 8001
    model_repository: /models
    wait_for_model: true
    forget_file: /models/.forget
    drain_s: 5
    slow_ms: 250
    gpu_cache_gb: 2
    cpu_cache_gb: 8
    call_memory_mb: 2048
    ssd_cache_gb: 100
    ssd_cache_dir: /var/cache/reckv/ssd
---
# Whatever releases models and erases users writes here. Create the file .forget first, even if empty:
# a replica that cannot read it could serve an erased user, and so does not start.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: reckv-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: reckv
spec:
  replicas: 3
  serviceName: reckv-replicas
  podManagementPolicy: Parallel
  # The proxies must have seen a new pod ready before an update takes the next one.
  minReadySeconds: 10
  selector:
    matchLabels: {app: reckv}
  template:
    metadata:
      labels: {app: reckv}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      # This covers drain_s, the calls under way, and a flush of both memory tiers at 100 MiB/s.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: reckv}
      containers:
        - name: reckv
          image: reckv:0.1.0
          # A pod cannot raise its memlock limit, so io_uring needs IPC_LOCK to register the host
          # tier. This command hands it to the server. Remove both together.
          command: [setpriv-ipc-lock, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, reckv]
          args: [serve, --config, /etc/reckv/reckv.yaml]
          securityContext:
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            # RuntimeDefault blocks io_uring from containerd 2.0 on, and the server then uses threads.
            seccompProfile: {type: Unconfined}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # The memory is for both tiers and call_memory_mb, with 4 GiB for weights and workspaces.
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {cpu: 4, memory: 16Gi}
          # The server is live while it loads models, opens its SSD and erases, however long that takes.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # A subPath would keep showing a file that has been replaced, so there is none.
          volumeMounts:
            - {name: config, mountPath: /etc/reckv, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /var/cache/reckv}
      volumes:
        - name: config
          configMap: {name: reckv}
        - name: models
          persistentVolumeClaim: {claimName: reckv-models, readOnly: true}
  # Name a storageClassName of fast disks, with ext4 or XFS.
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 128Gi}
  # The volume of a replica that is gone for good would keep users whom nothing erases.
  persistentVolumeClaimRetentionPolicy: {whenScaled: Delete, whenDeleted: Delete}
---
# Names all the pods. Unready ones are listed too, since `reckv forget --server` must not skip one.
apiVersion: v1
kind: Service
metadata:
  name: reckv-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: reckv}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
---
# Each replica has a Service, whose address outlives its pods and leads only to one that is ready.
# A pod's own name would change its address late, and HAProxy takes a name that returns for ready.
apiVersion: v1
kind: Service
metadata: {name: reckv-0}
spec:
  selector: {statefulset.kubernetes.io/pod-name: reckv-0}
  ports: [{name: http, port: 8000}, {name: grpc, port: 8001}]
---
apiVersion: v1
kind: Service
metadata: {name: reckv-1}
spec:
  selector: {statefulset.kubernetes.io/pod-name: reckv-1}
  ports: [{name: http, port: 8000}, {name: grpc, port: 8001}]
---
apiVersion: v1
kind: Service
metadata: {name: reckv-2}
spec:
  selector: {statefulset.kubernetes.io/pod-name: reckv-2}
  ports: [{name: http, port: 8000}, {name: grpc, port: 8001}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reckv
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: reckv}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reckv-proxy
spec:
  replicas: 2
  selector:
    matchLabels: {app: reckv-proxy}
  template:
    metadata:
      labels: {app: reckv-proxy}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8404"
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: reckv-proxy}
      containers:
        - name: haproxy
          image: haproxy:2.6
          command: [haproxy, -W, -db, -f, /etc/haproxy/haproxy.cfg]
          env:
            - {name: PROXY, value: 0.0.0.0}
            - {name: REPLICA_0, value: reckv-0}
            - {name: REPLICA_1, value: reckv-1}
            - {name: REPLICA_2, value: reckv-2}
          securityContext:
            runAsNonRoot: true
            runAsUser: 99
            runAsGroup: 99
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8404}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 2
          # Connections go on arriving until every node has seen the pod leave the Service.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: config, mountPath: /etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: reckv-proxy}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reckv-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: reckv-proxy}
---
# What clients call.
apiVersion: v1
kind: Service
metadata:
  name: reckv
spec:
  selector: {app: reckv-proxy}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
