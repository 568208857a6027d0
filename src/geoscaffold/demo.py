"""The whole pipeline on generated houses. Each step is a command that it prints, and that resumes if run again."""

import shlex
import shutil
import time
from json import dumps
from pathlib import Path
from typing import NamedTuple

from geoscaffold.cli import run
from geoscaffold.files import taking_paths, write_json
from geoscaffold.outputs import Kind, claim, discard, exactly
from geoscaffold.provenance import Provenance


class Size(NamedTuple):
    train_houses: int
    episodes_per_house: int
    unseen_houses: int
    unseen_episodes: int
    tokenizer_steps: int
    first_turn_steps: int
    policy_steps: int


FULL = Size(300, 20, 50, 300, 600, 800, 1000)
QUICK = Size(2, 3, 2, 4, 3, 2, 3)
DEMO = Kind("demo", 1, exactly(r"report\.html", r"geometry\.json"))


@taking_paths
def demo(*, out: Path, quick: bool = False, seed: int = 0, overwrite: bool = False) -> None:
    """Generate houses, collect, train both stages from scratch, export, and evaluate in unseen houses.

    Args:
        out: Gets `export/`, `eval/` and `report.html`. Run the same command again to resume.
        quick: Run every step at a token size, to check an installation. The policy learns nothing.
        seed: Decides the houses and the training.
        overwrite: Replace an earlier demo in the folder.
    """
    from geoscaffold.evaluation.geometry import score_geometry

    size, started = QUICK if quick else FULL, time.monotonic()
    with claim(out, DEMO, Provenance({"size": size._asdict(), "seed": seed}), overwrite) as output:
        steps = _steps(out, size, seed)
        for number, (title, command) in enumerate(steps, start=1):
            afresh = overwrite and number == 1
            arguments = [*map(str, command), *["--overwrite"] * afresh]
            print(f"\n[{number}/{len(steps)}] {title}\n$ geoscaffold {shlex.join(arguments)}", flush=True)
            run(arguments)
            if afresh:
                _discard_later_steps(out)
                output.replace()
        with output.writing(out / "report.html") as report:
            shutil.copyfile(out / "eval" / "report.html", report)
        geometry = score_geometry(out / "policy", out / "walks" / "train", out / "walks" / "val_unseen")
        output.write(out / "geometry.json", write_json, geometry)

    print("\nGeometry in unseen houses (lower is better)   from the queries   mean map")
    for name, errors in geometry.items():
        measure = f"{name}, {'relative' if name == 'depth' else 'squared'} error"
        print(f"  {measure:<44}{errors['queries']:>16.3f}{errors['mean_map']:>11.3f}")
    depth = geometry["depth"]
    print(
        f"The depth tokenizer's own error is {depth['tokenizer']:.1%}, with {depth['codes_in_use']:.0%} of its codes."
    )
    print(f"\nThese were short routes within one room. Took {(time.monotonic() - started) / 60:.1f} minutes.")
    print(f"Open {out / 'report.html'}")


def _discard_later_steps(out: Path) -> None:
    """The last step's results first. Whatever else users keep in these folders stays."""
    from geoscaffold.bundle import HEADER
    from geoscaffold.data.store import STORE
    from geoscaffold.evaluation.results import RESULTS
    from geoscaffold.export import folder
    from geoscaffold.training.identity import RUN

    discard(out / "eval", RESULTS)
    for name in ("policy", "first-turns", "tokenizer"):
        if (out / name / "export" / HEADER).is_file():
            folder.discard(out / name / "export")
        discard(out / name, RUN)
    for name in ("val_unseen", "train"):
        discard(out / "walks" / name, STORE)


def _steps(out: Path, size: Size, seed: int) -> list[tuple[str, list[object]]]:
    houses, walks = out / "houses", out / "walks"

    def place(split: str) -> list[object]:
        return ["--episodes", houses / split / f"{split}.json.gz", "--scenes", houses / "scenes"]

    def collect(split: str, *options: object) -> list[object]:
        return ["collect", *place(split), "--out", walks / split, "--rig", "small", *options]

    def fit(name: str, configs: list[str], steps: int, *options: object) -> list[object]:
        return [
            *("fit", *(part for config in configs for part in ("--config", f"configs/{config}.yaml"))),
            *("--out", out / name, "--data.sources", dumps([str(walks / "train")], ensure_ascii=False)),
            *("--trainer.max_steps", steps, "--seed_everything", seed, *options),
        ]

    generate = [
        *("houses", "--out", houses, "--routes", "short", "--seed", seed, "--tours", 0, "--grounding-questions", 0),
        *("--train-houses", size.train_houses, "--episodes-per-house", size.episodes_per_house),
        *("--unseen-houses", size.unseen_houses, "--val-unseen-episodes", size.unseen_episodes),
    ]
    policy = ["geoscaffold", "hardware/cpu", "demo/policy"]
    codes = ["--model.options.entries", 32]  # enough for these houses, and cheap for Stage II to predict
    earlier = ["--model.scaffold.tokenizer", out / "tokenizer", "--model.init_from", out / "first-turns"]
    evaluate = [
        *("evaluate", out / "export", *place("val_unseen"), "--out", out / "eval", "--controls"),
        *("--max-steps", 60, "--streams", 64, "--geometry-from", out / "policy"),
    ]
    return [
        ("Generate houses and routes", generate),
        ("Record the expert, who makes and mends mistakes", collect("train", "--noise", 0.15, "--noise-steps", 3)),
        ("Record held-out walks, only to score geometry on", collect("val_unseen")),
        (
            "Stage I: the depth tokenizer",
            fit("tokenizer", ["tokenizer", "demo/tokenizer"], size.tokenizer_steps, *codes),
        ),
        ("Stage II: first turns alone", fit("first-turns", [*policy, "demo/first-turns"], size.first_turn_steps)),
        ("Stage II: whole walks, with the scaffold", fit("policy", policy, size.policy_steps, *earlier)),
        ("Export", ["export", out / "policy", "--out", out / "export", "--overwrite"]),
        ("Evaluate in unseen houses", evaluate),
        ("Add the scores to the export's model card", ["card", out / "export", "--results", out / "eval"]),
    ]
