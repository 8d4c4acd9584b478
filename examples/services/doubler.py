"""What `worker = { torch = "doubler.py" }` needs: a module, and the names, types and shapes of its tensors."""

import torch

MODEL = torch.nn.Linear(2, 2, bias=False)
MODEL.weight.data = 2 * torch.eye(2)

INPUTS = {"input": ("FP32", [-1, 2])}
OUTPUTS = {"output": ("FP32", [-1, 2])}
