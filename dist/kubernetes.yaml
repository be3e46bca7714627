# A pod that holds a GPU for `evenbeat run --via 'kubectl exec -i evenbeat --'`. docs/ssh.md has the steps.
apiVersion: v1
kind: Pod
metadata:
  name: evenbeat
  labels:
    app.kubernetes.io/name: evenbeat
spec:
  # A pod that is forgotten gives its GPUs back after 12 hours.
  activeDeadlineSeconds: 43200
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 7441
    runAsGroup: 7441
    fsGroup: 7441
    # For an AMD GPU, add the group that owns /dev/kfd on the node, as in `supplementalGroups: [109]`.
    seccompProfile:
      type: RuntimeDefault
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
  containers:
    - name: evenbeat
      # Built from the Containerfile, and pushed to a registry of yours.
      image: registry.example/evenbeat:0.1.0
      env:
        - name: HOME
          value: /var/cache/evenbeat
      # With whole CPUs and no requests below these limits, the static CPU manager gives it cores of its own.
      resources:
        limits:
          nvidia.com/gpu: 1 # or amd.com/gpu
          cpu: 4
          memory: 16Gi
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: home
          mountPath: /var/cache/evenbeat
        - name: tmp
          mountPath: /tmp
  volumes:
    # It holds the store, and any binary that is copied. With a persistentVolumeClaim they outlast the pod.
    - name: home
      emptyDir: {}
    - name: tmp
      emptyDir: {}
