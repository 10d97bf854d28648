# One supervisor per pod, each with a state folder of its own. Deploy without a restart by
#   kubectl exec genswap-0 -- rm -rf /state/next && kubectl cp plugins genswap-0:/state/next && kubectl exec genswap-0 -- genswap deploy /state/next
# The folder is removed first, since a copy into one that exists would land a level further down.
apiVersion: v1
kind: Service
metadata:
  name: genswap
spec:
  clusterIP: None
  selector: { app: genswap }
  ports:
    - { name: http, port: 9090 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: genswap
spec:
  serviceName: genswap
  replicas: 1
  selector:
    matchLabels: { app: genswap }
  template:
    metadata:
      labels: { app: genswap }
    spec:
      terminationGracePeriodSeconds: 10
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: genswap
          image: genswap # Built from the Dockerfile beside this file.
          imagePullPolicy: Never # Name your own registry above, and then remove this line.
          ports:
            - { name: http, containerPort: 9090 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          securityContext: { allowPrivilegeEscalation: false }
          volumeMounts:
            - { name: state, mountPath: /state }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 2Gi }
