import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend


@pytest.fixture
def compiler(monkeypatch):
    """Counts what is compiled. It traces as the default back end does, but generates no code and allows no break."""
    counter, original = CompileCounterWithBackend("aot_eager"), torch.compile

    def compile(function, options=None, **others):
        return original(function, **{"backend": counter, "fullgraph": True} | others)

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", compile)
    yield counter
    torch._dynamo.reset()
