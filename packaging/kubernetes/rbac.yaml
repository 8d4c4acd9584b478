# All that the scheduler may do. It cannot read secrets, and cannot create, change or delete a pod
# but by binding it, evicting it or setting its status.
apiVersion: v1
kind: Namespace
metadata:
  name: hotberth
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hotberth
  namespace: hotberth
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hotberth
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hotberth
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hotberth }
subjects:
  - { kind: ServiceAccount, name: hotberth, namespace: hotberth }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hotberth
  namespace: hotberth
rules:
  # The right to create cannot be limited to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [hotberth]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hotberth
  namespace: hotberth
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: hotberth }
subjects:
  - { kind: ServiceAccount, name: hotberth, namespace: hotberth }
