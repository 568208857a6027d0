"""`geoscaffold plan`. Lightning takes seconds to import, so the help is answered here."""

from collections.abc import Sequence

HELP = """\
usage: geoscaffold plan --config FILE [--config FILE ...] [--gpus COUNTxGB] [--json] [--OPTION VALUE ...]

Say how `lightning fit` would lay a run out, and whether it fits. It needs no GPU, weights or data.

  --config FILE    A stage, then any overlays. Every other option of `lightning fit` is taken too.
  --gpus COUNTxGB  The GPUs of all nodes, such as 4x48. By default, the devices of this machine.
  --json           Print one JSON object, with `fits`, `gib_per_gpu` and `global_batch` among its keys."""


def plan(arguments: Sequence[str]) -> None:
    if not arguments or {"-h", "--help"} & set(arguments):
        print(HELP)
        return
    from geoscaffold.cli.planning import show_plan

    show_plan(arguments)
