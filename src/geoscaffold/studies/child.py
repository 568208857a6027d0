"""`python -m geoscaffold.studies.child COMMAND ...`: a job that does not outlive the study that started it."""

import os
import signal
from threading import Thread

from geoscaffold.cli import main


def _follow_study() -> None:
    """Standard input is a pipe that the study holds open, and the system closes if the study is killed."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)  # the job's own process group, with its workers; every command resumes after a kill


if __name__ == "__main__":
    if os.getpgid(0) == os.getpid():  # not the further ranks, which Lightning starts by this same command line
        Thread(target=_follow_study, daemon=True).start()
    main()
