import multiprocessing
import socket
from multiprocessing.connection import wait

import pytest
import ranks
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


@pytest.fixture
def launch(tmp_path):
    """Start two processes as torchrun does on one node, or srun on two. Return their statuses and standard errors."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(ranks.PRELOAD)  # imports take far longer than these runs

    def run(arguments, strategy, slurm=False, fault=None):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        shape = ("--trainer.num_nodes", 2, "--trainer.devices", 1) if slurm else ("--trainer.devices", 2)
        arguments = [*map(str, (*arguments, *shape)), "--trainer.strategy", strategy, "--trainer.accelerator", "cpu"]
        processes = []
        for rank in range(2):
            if slurm:
                names = {"NTASKS": 2, "NNODES": 2, "JOB_NAME": "fit", "PROCID": rank, "NODEID": rank, "LOCALID": 0}
                own = {f"SLURM_{name}": value for name, value in names.items()} | {"SLURM_NTASKS_PER_NODE": 1}
            else:
                own = {"TORCHELASTIC_RUN_ID": 0, "WORLD_SIZE": 2, "RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
            job = (arguments, shared | own, tmp_path / f"rank-{rank}", fault if rank else None)
            processes.append(context.Process(target=ranks.fit, args=job))
            processes[-1].start()
        wait([process.sentinel for process in processes], 600)
        for process in processes:
            process.join(60)
            process.kill()
        ended = [(process.exitcode, (tmp_path / f"rank-{n}.err").read_text()) for n, process in enumerate(processes)]
        if not fault:
            assert [status for status, _ in ended] == [0, 0], ended[0][1] + ended[1][1]
        return ended

    return run
