# One ckptd, on the node with this label:
#   kubectl label node NODE ckptd/storage=single
#   ckptd token trainer --tokens tokens --write / > trainer.token
#   kubectl create secret generic ckptd-tokens --from-file tokens
# Set the image, the disk's path and the RDMA resource. Jobs then use ckpt://ckptd/RUN.
apiVersion: v1
kind: Service
metadata:
  name: ckptd
spec:
  # Clients open their data links to the node itself.
  clusterIP: None
  selector: {app.kubernetes.io/name: ckptd}
  ports:
    - {name: control, port: 7470}
    - {name: metrics, port: 7471}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ckptd
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: ckptd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ckptd}
      # With --metrics-listen:
      # annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7471"}
    spec:
      nodeSelector: {ckptd/storage: single}
      # RDMA connections are made to the addresses of the host's NICs.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: ckptd
          image: registry.example/ckptd:0.1.0
          args:
            - --data-dir=/mnt/nvme0/ckptd
            - --listen=0.0.0.0:7470
            # Metrics show the names of runs to whoever can reach the host.
            # - --metrics-listen=0.0.0.0:7471
            - --tokens=/run/ckptd/tokens/tokens
            - --log-format=json
            # The defaults follow a pod's memory limit, and this pod has only a request.
            - --cache-size=16GiB
            - --metadata-memory=8GiB
          ports:
            - {name: control, containerPort: 7470}
            - {name: metrics, containerPort: 7471}
          # The kubelet's gRPC probe speaks no TLS.
          readinessProbe:
            tcpSocket: {port: 7470}
            periodSeconds: 2
          resources:
            requests: {cpu: "8", memory: 32Gi}
            # As your RDMA device plugin names it.
            limits: {rdma/hca_shared_devices_a: 1}
          securityContext:
            # A pod cannot raise its memlock limit, and only root keeps an added capability.
            runAsUser: 0
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # The runtime's default profile blocks io_uring.
            seccompProfile: {type: Unconfined}
          volumeMounts:
            - {name: nvme0, mountPath: /mnt/nvme0/ckptd}
            - {name: state, mountPath: /var/lib/ckptd-state}
            - {name: tokens, mountPath: /run/ckptd/tokens, readOnly: true}
      volumes:
        # It must exist, and belong to root, who has no other rights in this pod.
        - name: nvme0
          hostPath: {path: /mnt/nvme0/ckptd, type: Directory}
        # Where ckptd remembers which disk held its store, in case that is not mounted one day.
        - name: state
          hostPath: {path: /var/lib/ckptd-pod-state, type: DirectoryOrCreate}
        - name: tokens
          secret: {secretName: ckptd-tokens, defaultMode: 256}  # 0400
