apiVersion: v1
kind: Namespace
metadata:
  name: lorakeet
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: Namespace
metadata:
  name: default
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: Secret
metadata: {name: s3, namespace: default}
stringData:
  AWS_ENDPOINT_URL: http://s3.s3.svc.cluster.local:8333
  AWS_ACCESS_KEY_ID: test-key-id
  AWS_SECRET_ACCESS_KEY: test-secret-key
---
apiVersion: v1
kind: Namespace
metadata: {name: s3}
---
apiVersion: v1
kind: Service
metadata: {name: s3, namespace: s3}
spec:
  selector: {app: s3}
  ports: [{port: 8333}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: s3, namespace: s3}
spec:
  selector:
    matchLabels: {app: s3}
  template:
    metadata:
      labels: {app: s3}
    spec:
      enableServiceLinks: false
      containers:
        - name: s3
          image: localhost/lorakeet-servers:dev
          imagePullPolicy: Never
          args: [server, -dir=/tmp, -ip=127.0.0.1, -ip.bind=0.0.0.0, -s3, -master.telemetry=false,
                 -master.volumeSizeLimitMB=1024, -volume.max=32, -volume.minFreeSpace=100MiB]
          env:
            - {name: AWS_ACCESS_KEY_ID, value: test-key-id}
            - {name: AWS_SECRET_ACCESS_KEY, value: test-secret-key}
          readinessProbe:
            tcpSocket: {port: 8333}
            periodSeconds: 1
          volumeMounts: [{name: data, mountPath: /tmp}]
      volumes: [{name: data, emptyDir: {}}]
