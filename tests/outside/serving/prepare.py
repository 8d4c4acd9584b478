"""Writes MiniLM, small heads for it and a file of services into the present directory."""

import sys
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper


def head(node: onnx.NodeProto, shape: list[str | int], result: list[str | int]) -> onnx.ModelProto:
    graph = helper.make_graph(
        [node],
        "head",
        [helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, result)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7)


def service(name: str, model: str, more: str, table: str = "services") -> str:
    worker = f"onnx = '{model}.onnx', python = '{sys.executable}', length = 8, max_batch = 16"
    return f"[[{table}]]\nname = '{name}'\nworker = {{ {worker} }}\n{more}\n"


Path("minilm.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
for name, operation in [("mean", "ReduceMean"), ("max", "ReduceMax")]:
    pooling = helper.make_node(operation, ["last_hidden_state"], ["embedding"], axes=[1], keepdims=0)
    onnx.save(head(pooling, ["batch", "tokens", 384], ["batch", 384]), f"{name}.onnx")
onnx.save(head(helper.make_node("Neg", ["x"], ["y"]), ["batch", 384], ["batch", 384]), "negate.onnx")

Path("services.toml").write_text(
    service("minilm", "minilm", "slo_ms = 20000")
    + service("trunk", "minilm", "", table="prefixes")
    + service("mean", "mean", "slo_ms = 20000\nprefix = 'trunk'")
    + service("max", "max", "slo_ms = 20000\nprefix = 'trunk'")
    + service("negate", "negate", "")
    + "[[queries]]\nname = 'opposite'\nslo_ms = 40000\nstages = [{ service = 'mean' }, { service = 'negate' }]\n"
)
