"""When what a result came from has changed, the work is done again or refused by name."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from formats.record import COMMANDS, PLACE, contents, printed
from mishaps import LONG, OUT, at_out, pieces
from PIL import Image
from spoiling import SCENE, flip, held, repaint

from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.evaluation.results import saved
from geoscaffold.files import read_json, write_json

ORACLE = at_out(COMMANDS["oracle"])
SCORE = at_out(("score", *PLACE, "--paths", "oracle/submission.json"))


@pytest.mark.parametrize(
    "command",
    [ORACLE, (*ORACLE, "--shard", "0/1"), SCORE, LONG["collect"], LONG["annotate"]],
    ids=lambda command: command[0],
)
def test_a_repainted_scene_is_refused_by_name_and_a_moved_one_is_not(command):
    printed(*command)
    before = pieces()
    shutil.copytree("houses/scenes", "moved", copy_function=shutil.copy)
    printed(*("moved" if word == "houses/scenes" else word for word in command))
    assert pieces() == before
    repaint()
    with pytest.raises(InputError, match=f"different scene {SCENE.name}"):
        printed(*command)


def as_gltf(scene):
    files = trimesh.exchange.gltf.export_gltf(scene)
    return files | {"house.gltf": files.pop("model.gltf")}, "house.gltf", next(n for n in files if n.endswith(".bin"))


def as_obj(scene):
    [mesh] = scene.geometry.values()
    mesh.visual = trimesh.visual.TextureVisuals(
        np.zeros((len(mesh.vertices), 2)), image=Image.new("RGB", (2, 2), "red")
    )
    text, files = trimesh.exchange.obj.export_obj(mesh, return_texture=True)
    return files | {"house.obj": text.encode()}, "house.obj", next(name for name in files if name.endswith(".png"))


@pytest.mark.parametrize("convert", [as_gltf, as_obj])
def test_a_scenes_side_files_are_part_of_it(convert):
    files, name, side = convert(trimesh.load_scene(SCENE))
    for file, data in files.items():
        SCENE.with_name(file).write_bytes(data)
    document = read_json(Path(PLACE[1]))
    write_json(Path(PLACE[1]), {"episodes": [episode | {"scene_id": name} for episode in document["episodes"]]})
    printed(*ORACLE)
    SCENE.with_name("notes.png").write_text("no part of it")
    printed(*ORACLE)
    flip(SCENE.with_name(side))
    with pytest.raises(InputError, match=f"different scene {name}"):
        printed(*ORACLE)


@pytest.mark.parametrize("store", ["bare", "large"], ids=["new", "first release"])
def test_targets_are_not_read_beside_other_frames(store):
    annotate = "annotate", store, "--scenes", "houses/scenes", "--workers", 1
    collect = COMMANDS["large"] if store == "large" else (*LONG["collect"][:-1], store, "--no-targets")
    if store == "bare":
        printed(*collect, "--overwrite")
        printed(*annotate)
        printed(*collect, "--overwrite")
        printed("check", store)  # the frames are the same
    repaint()
    printed(*collect, "--overwrite")
    assert open_trajectories(Path(store)).target("depth", 0, [0]) == [None]
    with pytest.raises(InputError, match="replay: was made from other frames"):
        printed("check", store)
    with pytest.raises(InputError, match=r"different (scene|frames)"):
        printed(*annotate)
    printed(*annotate, "--overwrite")
    printed("check", store)


def test_a_video_that_is_replaced_at_the_same_size_is_answered_again():
    picture = min(Path("houses/videos/views/train_0_0000_train").iterdir())
    Image.open(picture).save(picture, "BMP")
    printed(*LONG["answer"])
    flip(picture)
    printed(*LONG["answer"])
    asked = [row["video"] for row in saved(OUT)]
    assert asked[3:] == [picture.relative_to("houses/videos").as_posix()]


@pytest.mark.parametrize("name", ["oracle", "store", "targets"])
def test_the_first_releases_results_go_by_date_until_they_are_resumed_once(name):
    folder = Path("large/targets" if name == "targets" else name)
    SCENE.touch()
    with pytest.raises(InputError, match=f"different scene {SCENE.name}.*`touch`"):
        printed(*COMMANDS[name])
    for path in folder.rglob("*"):
        path.touch()
    printed(*COMMANDS[name])
    os.utime(SCENE, (2e9, 2e9))
    printed(*COMMANDS[name])
    repaint()
    with pytest.raises(InputError, match=rf"different scene {SCENE.name}.*replace them\.$"):
        printed(*COMMANDS[name])


def test_the_first_releases_targets_outlast_resuming_and_remaking_their_store():
    before = contents("large")
    printed(*COMMANDS["large"])
    printed(*COMMANDS["targets"])
    printed(*COMMANDS["large"], "--overwrite")
    after = contents("large")
    assert [walk["depth"] for walk in after] == [walk["depth"] for walk in before]


def test_the_first_releases_answers_are_made_again_for_a_newer_video():
    min(Path("houses/videos/views/train_0_0000_train").iterdir()).touch()
    printed(*COMMANDS["answers"])
    assert len(list(saved(Path("answers")))) == 4


def test_a_folder_that_was_copied_without_its_hidden_files_is_replaced_whole():
    printed(*LONG["collect"], "--limit", 1)
    for path in OUT.glob(".*"):
        path.unlink()
    printed(*LONG["collect"], "--overwrite")
    assert len(held(OUT)) == 2 and json.loads(printed("check", OUT, "--json"))["trajectories"] == 2
