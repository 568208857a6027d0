"""`lightning fit`. Lightning takes seconds to import, so the short help is answered here."""

from collections.abc import Sequence

HELP = """\
usage: lightning fit --config FILE [--config FILE ...] [--OPTION VALUE ...]

Train a depth tokenizer or a policy. The same command resumes the run.
It lays the recipe's batch out on the devices present, as `geoscaffold plan` shows.

  --config FILE     A stage, then any overlays. Later files and options override earlier ones.
                    Stages: configs/tokenizer.yaml, geoscaffold.yaml, baseline.yaml and veme.yaml.
                    Overlays: the files in configs/backbone/, configs/ablation/ and configs/hardware/.
  --out DIR         The run's folder.
  --overwrite       Start afresh. The earlier results go once there is a new checkpoint.
  --ckpt_path FILE  Resume from this checkpoint instead of the last.
  --gpu_gib N       Plan for this much memory on each device, not for all of it.
  --print_config    Print every setting with its value, and stop.
  --help-all        Describe the trainer's, the checkpoints' and closed-loop validation's options.
  --model.help CLASS, --data.help CLASS
                    Describe the options of a class that a stage's file names.

Any setting can be given by its dotted name:

  --data.sources "[data/R2R, data/RxR]"  --model.optimizer.rate 1e-5  --data.global_batch 64  --trainer.devices 4"""


def fit(arguments: Sequence[str]) -> None:
    if not arguments or {"-h", "--help"} & set(arguments):
        print(HELP)
        return
    from geoscaffold.cli.trainer import train

    train(["--help" if argument == "--help-all" else argument for argument in arguments])
