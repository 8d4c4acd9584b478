//! Nodes and pods to create.

use serde_json::{Value, json};

const GPU: &str = "nvidia.com/gpu";

#[derive(Clone)]
pub struct Object(pub Value);

/// With 64 cores and 512 GiB.
pub fn node(name: &str, gpus: u32) -> Object {
    let all = json!({ GPU: gpus.to_string(), "cpu": "64", "memory": "512Gi", "pods": "110" });
    let ready = json!([{ "type": "Ready", "status": "True" }]);
    Object(json!({
        "kind": "Node",
        "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name } },
        "status": { "capacity": all, "allocatable": all, "conditions": ready },
    }))
}

/// Of 8 GPUs each.
pub fn nodes(count: usize) -> impl Iterator<Item = Object> {
    (0..count).map(|number| node(&format!("node-{number}"), 8))
}

pub fn pod(name: &str, gpus: u32) -> Object {
    let container = json!({ "name": "main", "image": "busybox:1", "resources": { "limits": { GPU: gpus.to_string() } } });
    Object(json!({
        "kind": "Pod",
        "metadata": { "name": name, "namespace": "default" },
        "spec": { "schedulerName": "hotberth", "restartPolicy": "Never", "containers": [container] },
    }))
}

/// Named `prefix-0` and so on.
pub fn pods(prefix: &str, count: usize, gpus: u32) -> impl Iterator<Item = Object> {
    (0..count).map(move |number| pod(&format!("{prefix}-{number}"), gpus))
}

pub fn gang(name: &str, size: usize, gpus: u32) -> impl Iterator<Item = Object> {
    pods(name, size, gpus).map(move |pod| pod.wish("gang", name).wish("gang-size", size))
}

impl Object {
    pub fn wish(mut self, key: &str, value: impl ToString) -> Self {
        self.0["metadata"]["annotations"][format!("hotberth/{key}")] = value.to_string().into();
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = value.into();
        self
    }

    pub fn spec(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0["spec"][field] = value.into();
        self
    }

    pub fn container(mut self, field: &str, value: Value) -> Self {
        self.0["spec"]["containers"][0][field] = value;
        self
    }

    pub fn request(mut self, resource: &str, amount: &str) -> Self {
        self.0["spec"]["containers"][0]["resources"]["requests"][resource] = amount.into();
        self
    }

    pub fn within(mut self, namespace: &str) -> Self {
        self.0["metadata"]["namespace"] = namespace.into();
        self
    }

    /// Leaves it to kube-scheduler.
    pub fn foreign(self) -> Self {
        self.spec("schedulerName", "default-scheduler")
    }

    pub(super) fn collection(&self) -> String {
        match self.0["metadata"]["namespace"].as_str() {
            Some(namespace) => format!("/api/v1/namespaces/{namespace}/pods"),
            None => "/api/v1/nodes".into(),
        }
    }
}
