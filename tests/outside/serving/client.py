"""Calls the frontend with Triton's own client from many threads, and compares with ONNX Runtime."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

ADDRESS = sys.argv[1]
SESSION = onnxruntime.InferenceSession("minilm.onnx")
EXPECTED = {
    "minilm": ("last_hidden_state", lambda hidden: hidden),
    "mean": ("embedding", lambda hidden: hidden.mean(1)),
    "max": ("embedding", lambda hidden: hidden.max(1)),
    "opposite": ("y", lambda hidden: -hidden.mean(1)),
}


def ask(client: triton.InferenceServerClient, model: str, tokens: np.ndarray, binary: bool) -> None:
    arrays = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    inputs = [
        triton.InferInput(name, list(array.shape), "INT64").set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]
    output, expect = EXPECTED[model]
    wanted = None if binary else [triton.InferRequestedOutput(output, binary_data=False)]
    answer = client.infer(model, inputs, outputs=wanted, request_id=str(tokens[0, 0]))
    assert answer.get_response()["id"] == str(tokens[0, 0])
    np.testing.assert_allclose(answer.as_numpy(output), expect(SESSION.run(None, arrays)[0]), atol=1e-4, strict=True)


def converse(seed: int) -> int:
    random, client = np.random.default_rng(seed), triton.InferenceServerClient(ADDRESS)
    assert client.is_server_ready()
    assert client.is_model_ready("minilm")
    assert len(client.get_model_metadata("minilm")["inputs"]) == 3
    for turn in range(30):
        model = list(EXPECTED)[random.integers(len(EXPECTED))]
        tokens = random.integers(1_000, 30_000, (random.choice([1, 1, 3]), random.choice([8, 8, 13])))
        if turn % 10 == 5:
            tokens[0, 1] = 1_000_000
            try:
                ask(client, model, tokens, binary=True)
            except InferenceServerException as error:
                assert error.status() == "400", error
                assert "out of data bounds" in error.message(), error
                continue
            raise AssertionError("a token outside the vocabulary was accepted")
        ask(client, model, tokens, binary=turn % 4 != 0)
    return 27


with ThreadPoolExecutor(16) as pool:
    print(sum(pool.map(converse, range(16))), "answers agree")
