# One daemon on each node that is labelled tierstore=on. An engine's pod mounts the hostPath /run/tierstore, and sets
# TIERSTORE_ADDRESS=unix:/run/tierstore/sock.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tierstore
data:
  tierstore.toml: |
    [server]
    listen = "unix:/run/tierstore/sock"
    http = "0.0.0.0:7312"
    log_format = "json"
    # The user ids that engines run as. They get shared memory, and with it every tenant's KV.
    trusted_users = [0]

    [dram]
    capacity = "32GiB"

    [disk]
    path = "/var/cache/tierstore"
    capacity = "500GiB"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tierstore
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tierstore}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tierstore}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7312"}
    spec:
      nodeSelector: {tierstore: "on"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would arrive as TIERSTORE_* variables.
      terminationGracePeriodSeconds: 40  # Keep this above server.shutdown_deadline.
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: directories  # The kubelet makes a hostPath as root's.
          image: tierstore:0.1.0
          command: [chown, "7311", /run/tierstore, /var/cache/tierstore]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/tierstore}
            - {name: disk, mountPath: /var/cache/tierstore}
      containers:
        - name: tierstore
          image: tierstore:0.1.0
          env:
            - {name: TIERSTORE_CONFIG, value: /etc/tierstore/tierstore.toml}
          ports:
            - {name: http, containerPort: 7312}
          resources:  # dram.capacity, and room for the index and the disk processes
            requests: {cpu: "2", memory: 36Gi}
            limits: {memory: 36Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 8
            failureThreshold: 6
          securityContext:
            runAsUser: 7311
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tierstore, readOnly: true}
            - {name: socket, mountPath: /run/tierstore}
            - {name: disk, mountPath: /var/cache/tierstore}
            - {name: compiled, mountPath: /var/cache/tierstore-compiled}
      volumes:
        - {name: config, configMap: {name: tierstore}}
        - {name: socket, hostPath: {path: /run/tierstore, type: DirectoryOrCreate}}
        - {name: disk, hostPath: {path: /var/cache/tierstore, type: DirectoryOrCreate}}
        - {name: compiled, emptyDir: {}}
