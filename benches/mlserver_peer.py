"""The model of the serving benchmark, and MLServer serving it with adaptive batching."""

import json
import os
import sys
from pathlib import Path

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Embedder(MLModel):
    async def load(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession("pooled.onnx", options)
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        inputs = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        embedding = NumpyCodec.encode_output("embedding", self.session.run(None, inputs)[0])
        return InferenceResponse(model_name=self.name, outputs=[embedding])


def prepare() -> None:
    """Pools inside the model, so that writing JSON is not most of MLServer's work."""
    import onnx
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    hidden = model.graph.output.pop().name
    model.graph.node.append(onnx.helper.make_node("ReduceMean", [hidden], ["embedding"], axes=[1], keepdims=0))
    model.graph.output.append(onnx.helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, ["batch", 384]))
    onnx.save(model, "pooled.onnx")


def serve(port: str, workers: str, batch: str, delay_s: str) -> None:
    settings = {
        "host": "127.0.0.1",
        "http_port": int(port),
        "grpc_port": 0,
        "metrics_endpoint": None,
        "debug": False,
        "parallel_workers": int(workers),
    }
    model = {
        "name": "model",
        "implementation": "mlserver_peer.Embedder",
        "max_batch_size": int(batch),
        "max_batch_time": float(delay_s),
    }
    Path("settings.json").write_text(json.dumps(settings))
    Path("model-settings.json").write_text(json.dumps(model))
    program = Path(sys.executable).with_name("mlserver")
    environment = {"PYTHONPATH": str(Path(__file__).parent), "PYTHONDONTWRITEBYTECODE": "1"}
    os.execve(program, [program, "start", "."], os.environ | environment)


if __name__ == "__main__":
    prepare() if sys.argv[1] == "prepare" else serve(*sys.argv[2:])
