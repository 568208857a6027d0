"""The model card: an export's `README.md`. It is no part of the export's fingerprint, so scores can be added to it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from geoscaffold.data import trained_on
from geoscaffold.evaluation.measures import METRICS
from geoscaffold.evaluation.summary import cautions, runs, shown
from geoscaffold.export.edits import sealed
from geoscaffold.files import write_text
from geoscaffold.text import markdown

CARD = "README.md"
FRONT = """---
library_name: geoscaffold
pipeline_tag: robotics
tags: [vision-and-language-navigation]
---

# A geoscaffold navigation policy

It follows a route instruction from a forward-facing camera, and answers each frame with stop, forward, left or right.
It does not guard against collisions. The licences of its backbone and its training data apply to it.

```python
from geoscaffold import Navigator

navigator = Navigator.load("THIS_FOLDER_OR_HUB_NAME")
navigator.reset("Walk past the sofa and stop at the door.")
action = navigator.act(rgb)  # (height, width, 3) uint8
```

`geoscaffold serve THIS_FOLDER_OR_HUB_NAME` serves it to robots.
"""
ADDING = "`geoscaffold card EXPORT --results DIR` adds the scores from a `geoscaffold evaluate` of this export below."


def write_card(folder: Path, header: Mapping[str, Any]) -> None:
    write_text(folder / CARD, model_card(header))


def model_card(header: Mapping[str, Any]) -> str:
    return f"{FRONT}\n{sealed(facts(header))}"


def facts(header: Mapping[str, Any]) -> str:
    """The part of the card that a new export outdates."""
    rig, training = header["rig"], dict(header.get("training", {}))
    validation = training.pop("closed_loop", None)
    camera = {
        "Frame": f"{rig['width']}x{rig['height']} RGB",
        "Horizontal field of view": f"{rig['hfov']} degrees",
        "Camera height": f"{rig['camera_height']} m, level",
        "Forward step": f"{rig['forward_step']} m",
        "Turn": f"{rig['turn_angle']} degrees",
        "Body": f"{rig['agent_radius']} m in radius, {rig['agent_height']} m high",
    }
    recipe = {"backbone": header["backbone"], "methods": header["methods"], "dialogue": header["dialogue"]}
    recipe |= {"training": training, "libraries": header.get("libraries")}
    parts = [
        "## Camera and steps\n",
        _table(["It assumes", "Value"], camera.items()),
        "## Recipe\n",
        _table(["Setting", "Value"], ((markdown(name), _code(value)) for name, value in _leaves(recipe))),
    ]
    if quantisation := header.get("quantisation"):
        parts += ["## Quantisation\n", markdown(quantisation_report(quantisation)) + "\n"]
    parts += ["## Scores\n", ADDING + "\n"]
    if validation:
        scores = validation["scores"]
        parts += [
            f"### Validation during training{', before quantisation' if quantisation else ''}\n",
            f"At step {validation['step']:,}: {validation['episodes']:,} episodes of {_code(validation['split'])}, "
            f"with at most {validation['max_steps']} actions each.\n",
            *([f"{trained_on.statement(validation[trained_on.KEY])}\n"] if trained_on.KEY in validation else []),
            _score_table([("this policy", scores)]),
        ]
    return "\n".join(parts)


def quantisation_report(measured: Mapping[str, Any]) -> str:
    return (
        f"{measured['weights']} weights take {measured['bytes'] / 1e6:,.2f} MB, against "
        f"{measured['original_bytes'] / 1e6:,.2f} MB. The action agrees with the unquantised model's on "
        f"{measured['agreement']:.1%} of {measured['steps']:,} steps of {measured['walks']}."
    )


def evaluation_section(summary: Mapping[str, Any]) -> str:
    provenance, bounds = summary["provenance"], summary["intervals"]["sr"]
    variants = [name for name in ("shuffle_instructions", "blank_frames", "blocked_latents") if provenance[name]]
    notes = [
        f"{summary['episodes']:,} episodes in {summary['scenes']:,} scenes of the {provenance['simulator']} simulator,",
        f"with at most {provenance['max_steps']} actions each.",
        *([f"The 95% interval of SR is {shown('sr', bounds[0])} to {shown('sr', bounds[1])}."] if bounds else []),
        *cautions({trained_on.KEY: None, **summary}),
    ]
    title = ", ".join(["this policy", *(name.replace("_", " ") for name in variants)])
    return "\n".join(
        [
            f"### {_code(Path(provenance['episodes_file']).name)}\n",
            f"{markdown(' '.join(notes))} The episode file's SHA-256 is {_code(provenance['episodes_sha256'])}.\n",
            _score_table(runs(summary, title)),
        ]
    )


def _score_table(runs: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    names = [name for name in METRICS if runs[0][1].get(name) is not None]
    rows = ([markdown(title), *(shown(name, scores[name]) for name in names)] for title, scores in runs)
    return _table(["Rates in %", *(METRICS[name].title for name in names)], rows)


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [titles, ["---"] * len(titles), *rows])


def _code(value: Any) -> str:
    """A user's value as JSON in a code span, which it cannot end, within a cell that it cannot end either."""
    text = json.dumps(value, ensure_ascii=False).replace("`", "\\u0060").replace("|", "\\u007c")
    return f"`{text[1:-1] if isinstance(value, str) and value else text}`"
