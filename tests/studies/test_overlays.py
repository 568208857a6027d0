"""Every overlay runs through `study`, and the model that comes out differs from the full one as the overlay says."""

import json
from functools import cache
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from building import INSTRUCTION, ROOT, batch_of, random_walk

from geoscaffold.backbones.loading import BackboneSettings
from geoscaffold.cli.yamlfiles import flatten, merge, read_yaml
from geoscaffold.methods.scaffold.tokenizer import DepthVAE, DepthVQVAE
from geoscaffold.navigator import Navigator
from geoscaffold.studies.design import read_design
from geoscaffold.studies.plan import Planner
from geoscaffold.studies.study import study
from geoscaffold.training.learner import Learner

CONFIGS = ROOT / "configs"
OVERLAYS = sorted((CONFIGS / "ablation").glob("*.yaml"))
DEPTH, MASKS = {"depth_tokens", "depth_reconstruction"}, {"connectivity", "traversability"}


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """The shipped house-size settings, shrunk, with every variant as a row."""
    out = tmp_path_factory.mktemp("grid")
    briefly = {"trainer": {"max_steps": 1, "limit_val_batches": 0, "enable_progress_bar": False, "logger": False}}
    tokenizer = {**briefly, "model.options.width": 8, "data.batch_size": 2}
    settings = {
        "extends": "configs/study/common/houses.yaml",
        "seeds": 0,
        "against": "full",
        "inputs": {
            "houses": {"train_houses": 1, "unseen_houses": 2, "episodes_per_house": 1},
            "tokenizer": tokenizer,
            "vae": tokenizer,
            "tours": {"train_houses": 1, "unseen_houses": 2},
        },
        "train": {
            **briefly,
            "data.batch_size": 1,
            "model.backbone": {"width": 64, "layers": 2},
            "checkpoint.every_minutes": 30,
        },
        "variants": {
            "full.train.model.scaffold.head_width": 8,
            "veme.train.model.dialogue.question_frames": 2,
        },
        "evaluate.max_steps": 2,
    }
    # Unlike every overlay's, and short, so that the check of each export is quick.
    (out / "shape.yaml").write_text("model: {init_args: {dialogue: {window: 3, history: 2, history_pooling: 1}}}")
    settings["train"]["config"] = ["configs/hardware/cpu.yaml", str(out / "shape.yaml")]
    settings["variants"]["four-actions.like"] = settings["variants"]["pooled-history.like"] = "full"
    config = out / "grid.yaml"
    config.write_text(yaml.safe_dump(settings | {"out": str(out)}))
    results = study(config=config, in_process=True)
    cells = {cell.variant.name: cell for cell in Planner(read_design(config)).cells()}
    return SimpleNamespace(config=config, results=results, cells=cells)


@pytest.fixture(scope="module")
def learner(grid):
    return cache(lambda name: Learner.load(Path(grid.cells[name].agent).parent)[0])


def walk_batch(learner, steps=2, start=0):
    batch = batch_of(learner.policy.settings.dialogue, (INSTRUCTION, random_walk(steps), start))
    turns, scaffold = len(batch.windows[0].turn_steps), learner.structure.scaffold
    random = torch.Generator().manual_seed(0)
    for target, side in scaffold.target_sizes.items() if scaffold else ():
        values = torch.rand(turns, side, side, generator=random)
        batch.targets[target] = 0.5 + 5 * values if target == "depth" else values > 0.5
        batch.known[target] = torch.ones(turns, dtype=torch.bool)
    return batch


def tokens(learner, span, steps=1, start=0):
    return len(learner.policy(walk_batch(learner, steps, start)).layout.spans.get(span, ()))


def test_every_overlay_was_trained_exported_and_scored(grid):
    results, cells = grid.results, grid.cells
    assert not results["missing"] and all(row["scores"]["unseen"]["episodes"] == 2 for row in results["rows"])

    def configs(job):
        return {*job.configs, *(name for need in job.needs for name in configs(need))}

    used = {name for cell in cells.values() for name in configs(cell.job)}
    assert {f"configs/ablation/{path.name}" for path in OVERLAYS} <= used


@pytest.mark.parametrize(
    ("name", "losses", "queries"),
    [
        ("full", DEPTH | MASKS, 8),
        ("baseline", set(), 0),
        ("no-depth", MASKS, 4),
        ("no-traversability", DEPTH | {"connectivity"}, 6),
        ("no-connectivity", DEPTH | {"traversability"}, 6),
        ("depth-only", DEPTH, 4),
        ("depth-token-loss", {"depth_tokens"}, 4),
        ("depth-reconstruction-loss", {"depth_reconstruction"}, 4),
        ("depth-vae", DEPTH, 4),
        ("depth-pixels", {"depth_reconstruction"}, 4),
        ("image-states", DEPTH | MASKS, 0),
        ("action-states", DEPTH | MASKS, 0),
        ("no-reconstruction", set(), 8),
        ("causal", DEPTH | MASKS, 8),
        ("causal-reversed", DEPTH | MASKS, 8),
    ],
)
@torch.no_grad()
def test_the_objective_has_these_losses_and_a_turn_these_queries(learner, name, losses, queries):
    model = learner(name)
    found = model(walk_batch(model))
    counted = {key: term for key, term in found.terms.items() if term.known.any()}
    weighted = {key: term.weight * term.values[term.known].sum() for key, term in counted.items() if term.weight}
    assert weighted.keys() == {"policy", *losses}
    torch.testing.assert_close(found.windows.sum(), sum(weighted.values()))
    assert tokens(model, "queries") == queries


@torch.no_grad()
def test_depth_is_predicted_as_codes_as_continuous_latents_or_as_pixels(learner):
    expected = {"depth-only": (DepthVQVAE, (100, 32)), "depth-vae": (DepthVAE, (100, 8))}
    for name, (kind, shape) in (expected | {"depth-pixels": (type(None), (80, 80))}).items():
        model = learner(name)
        heads = model.supervision["scaffold"]
        assert type(heads.tokenizer) is kind
        assert heads.predict(model.policy(walk_batch(model)))["depth"].shape == (2, *shape)


@pytest.mark.parametrize(
    ("name", "span"), [("full", "queries"), ("image-states", "frame"), ("action-states", "answer")]
)
def test_the_heads_read_these_states_and_no_others(learner, name, span):
    model = learner(name)
    outputs = model.policy(walk_batch(model))
    total = sum(logits.square().sum() for logits in model.supervision["scaffold"].predict(outputs).values())
    (gradient,) = torch.autograd.grad(total, outputs.states)
    assert gradient.flatten(0, 1).any(1).nonzero()[:, 0].tolist() == outputs.layout.spans[span].tolist()


@pytest.mark.parametrize(("name", "heard"), [("full", range(8)), ("causal", range(4)), ("causal-reversed", range(8))])
def test_which_queries_the_depth_head_hears(learner, name, heard):
    """Depth's four queries come first, and so see no others under a causal mask, unless the order is reversed."""
    model = learner(name)
    outputs, embedding = model.policy(walk_batch(model, 1)), model.policy.methods["scaffold"].embedding
    predicted = model.supervision["scaffold"].predict(outputs)

    def sources(target):
        (gradient,) = torch.autograd.grad(predicted[target].square().sum(), embedding, retain_graph=True)
        return gradient.any(1).nonzero()[:, 0].tolist()

    assert sources("depth") == list(heard)
    assert sources("traversability") == ([6, 7] if name == "causal-reversed" else list(range(8)))


def test_blocked_latents_share_the_export_and_hide_its_queries(grid):
    full, blocked = grid.cells["full"], grid.cells["blocked"]
    assert blocked.agent == full.agent
    for cell, hidden in [(full, False), (blocked, True)]:
        flag = json.loads((cell.job.folder / "summary.json").read_text())["provenance"]["blocked_latents"]
        navigator, logits = Navigator.load(cell.agent, "cpu", blocked_latents=flag), []
        for _ in range(2):
            navigator.reset(INSTRUCTION)
            logits.append(navigator.decide({0: random_walk(1)[0][0]})[0].logits)
            navigator.policy.methods["scaffold"].embedding.data.normal_()
        assert (logits[0] == logits[1]) == hidden


@torch.no_grad()
def test_the_dialogues_shape(learner):
    full = learner("full")
    frame = tokens(full, "frame")
    assert (tokens(full, "frame", 40), tokens(full, "answer", 40)) == (3 * frame, 3)
    for turns in (8, 16, 32):
        assert tokens(learner(f"window-{turns}"), "frame", 40) == turns * frame
    assert (tokens(learner("four-actions"), "frame", 40), tokens(learner("four-actions"), "answer", 40)) == (
        3 * frame,
        12,
    )
    rows, columns = full.policy.backbone.grid
    assert tokens(full, "history", 4, start=3) == 2 * frame
    assert tokens(learner("pooled-history"), "history", 4, start=3) == 2 * -(-rows // 2) * -(-columns // 2)


def test_an_untrained_cell_has_the_weights_that_training_starts_from(learner):
    torch.manual_seed(0)
    start = BackboneSettings("qwen2.5-vl", "small", width=64, layers=2).build().state_dict()
    weights = learner("untrained").policy.backbone.state_dict()
    assert all(torch.equal(weights[key], values) for key, values in start.items())


def test_questions_are_asked_of_the_same_exports(grid):
    changes = ["name=asked", "columns=questions", "rows=[untrained, veme]", "answer={frames: 2, max_tokens: 1}"]
    models = set(grid.config.with_name("models").iterdir())
    rows = study(config=grid.config, changes=changes, in_process=True)["rows"]
    assert set(grid.config.with_name("models").iterdir()) == models
    for row in rows:
        scores = row["scores"]["questions"]
        summary = json.loads(Path(scores["folders"][0], "summary.json").read_text())
        assert scores["metrics"]["overall"]["mean"] == pytest.approx(summary["overall"]) and scores["scenes"] == 2
    assert rows[1]["scores"]["questions"]["metrics"]["overall"]["difference"]["low"] < 0


@pytest.mark.parametrize("overlay", [path for path in OVERLAYS if path.stem != "tokenizer-vae"], ids=lambda p: p.stem)
def test_overlays_compose_in_any_order(overlay):
    for backbone in (CONFIGS / "backbone").glob("*.yaml"):
        trees = [read_yaml(path) for path in (overlay, backbone, CONFIGS / "hardware" / "cpu.yaml")]
        first, *others = (flatten(merge(*order)) for order in permutations(trees))
        assert all(other == first for other in others)
