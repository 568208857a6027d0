"""The `geoscaffold` and `lightning` commands. Each is a function whose signature gives its options."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from io import TextIOWrapper
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from geoscaffold.errors import InputError, unknown
from geoscaffold.extras import naming_extras
from geoscaffold.text import printable

if TYPE_CHECKING:
    from cyclopts import App, ArgumentCollection

COMMANDS = {
    "demo": ("demo:demo", "Run the whole pipeline on generated houses"),
    "houses": ("simulators.houses.command:houses", "Generate scenes, episodes and questions"),
    "collect": ("collection.collect:collect", "Record expert or DAgger trajectories with their targets"),
    "annotate": ("annotation.annotate:annotate", "Add missing targets to existing trajectories"),
    "check": ("cli.check:check", "Validate and describe any input"),
    "fit": ("cli.fit:fit", "Train a depth tokenizer or a policy from --config files"),
    "plan": ("cli.plan:plan", "Say how a run would be laid out on some GPUs, and whether it fits"),
    "export": ("cli.export:export", "Write the deploy-only folder of a checkpoint, or quantise one"),
    "card": ("cli.export:card", "Add the scores of an evaluation to an export's model card"),
    "evaluate": ("evaluation.evaluate:evaluate", "Run an agent in closed loop and score it"),
    "score": ("evaluation.score:score", "Score paths in a submission format"),
    "answer": ("questions.answer:answer", "Answer and score questions about videos"),
    "score-qa": ("questions.score:score_qa", "Score a file of answers"),
    "study": ("studies.study:study", "Run a grid of variants and seeds, and compare them"),
    "serve": ("serving.serve:serve", "Serve an export to robots"),
    "navigate": ("cli.navigate:navigate", "Print the actions for a folder of frames or a video"),
}


def run(arguments: Sequence[str]) -> None:
    """Run one command. Only its own module is imported, which keeps `--help` quick."""
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: geoscaffold COMMAND [--help] ...\n")
        print("\n".join(f"  {name:<10} {summary}" for name, (_, summary) in COMMANDS.items()))
        return
    name, *rest = arguments
    if name == "--version":
        from importlib.metadata import version

        print(version("geoscaffold"))
        return
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    with naming_extras(f"`geoscaffold {name}`"):
        (_function(name) if name in ("fit", "plan") else parser(name))(rest)  # Lightning has a parser of its own


def parser(name: str) -> "App":
    """The options of any command but `fit` and `plan`. Calling it with arguments runs the command."""
    from cyclopts import App, Parameter

    return App(
        name=f"geoscaffold {name}",
        default_command=_function(name),
        default_parameter=Parameter(negative_iterable=()),
        config=_refuse_fractions,
        version_flags=(),
        result_action="return_none",
    )


def _refuse_fractions(_app: "App", _commands: tuple[str, ...], arguments: "ArgumentCollection") -> None:
    """Cyclopts would round them. It calls this with the options as typed."""
    for argument in arguments:
        for token in argument.tokens if argument.hint in (int, int | None) else ():
            with suppress(InvalidOperation):  # no number at all, which cyclopts reports
                if (number := Decimal(token.value)) != number.to_integral_value():
                    raise InputError(f"{argument.name} takes a whole number, not {token.value}.")


def _function(name: str) -> Callable[..., Any]:
    return resolve_name(f"geoscaffold.{COMMANDS[name][0]}")


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # instructions come in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        run(sys.argv[1:])
    except (InputError, OSError) as error:
        sys.exit("\n".join(map(printable, f"error: {error}".split("\n"))))
    except MemoryError:
        sys.exit("error: out of memory. Use smaller input files, frames or batches, or fewer workers.")
    except KeyboardInterrupt:
        sys.exit(130)
