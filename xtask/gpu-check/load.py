"""Keeps a GPU busy until the file `done` exists, and fails if its memory is ever not as it left it.

It needs only the driver. With `--pytorch` it trains a small model instead.
"""

import ctypes
import sys
import uuid
from pathlib import Path

WORDS = 1 << 28
THREADS = 256
ADD_ONE = b"""
.version 6.3
.target sm_60
.address_size 64
.visible .entry add_one(.param .u64 buffer) {
    .reg .b32 %r<5>;
    .reg .b64 %rd<4>;
    ld.param.u64 %rd1, [buffer];
    cvta.to.global.u64 %rd1, %rd1;
    mov.u32 %r1, %ctaid.x;
    mov.u32 %r2, %ntid.x;
    mov.u32 %r3, %tid.x;
    mad.lo.s32 %r1, %r1, %r2, %r3;
    mul.wide.u32 %rd2, %r1, 4;
    add.s64 %rd3, %rd1, %rd2;
    ld.global.u32 %r4, [%rd3];
    add.s32 %r4, %r4, 1;
    st.global.u32 [%rd3], %r4;
    ret;
}
"""


def count() -> None:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := driver[name](*arguments):
            sys.exit(f"{name} failed with CUDA error {code}")

    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    buffer, word, name = ctypes.c_uint64(), ctypes.c_uint32(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetUuid_v2", name, 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), ADD_ONE)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"add_one")
    call("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(4 * WORDS))
    call("cuMemsetD32_v2", buffer, 0, ctypes.c_size_t(WORDS))
    print("working on", uuid.UUID(bytes=name.raw), flush=True)

    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
    last_word = ctypes.c_uint64(buffer.value + 4 * (WORDS - 1))
    steps = 0
    while not steps or not Path("done").exists():
        call("cuLaunchKernel", kernel, WORDS // THREADS, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
        call("cuCtxSynchronize")
        call("cuMemcpyDtoH_v2", ctypes.byref(word), last_word, ctypes.c_size_t(4))
        steps += 1
        if word.value != steps:
            sys.exit(f"after {steps} steps the GPU has counted {word.value}")


def train() -> None:
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(1024, 4096, device="cuda")
    print("working on", torch.cuda.get_device_name(), flush=True)
    while not Path("done").exists():
        loss = model(inputs).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if not loss.isfinite():
            sys.exit("the loss is not finite")


if __name__ == "__main__":
    train() if "--pytorch" in sys.argv else count()
