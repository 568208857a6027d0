"""Numbers in another unit than the one meant, and fractions where they do and do not belong."""

import json
import math
import shutil

import numpy as np
import pytest
import trimesh

from geoscaffold.cli import parser
from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError


@pytest.fixture
def collect(cli, world, tmp_path):
    def run(*more, scenes=world / "scenes"):
        given = "--episodes", world / "train/train.json.gz", "--scenes", scenes, "--limit", 1, "--workers", 1
        cli("collect", *given, "--out", tmp_path / "out", *more)
        return open_trajectories(tmp_path / "out")

    return run


@pytest.mark.parametrize("scale", [100, 1000, 1 / 0.0254], ids=["centimetres", "millimetres", "inches"])
def test_a_mesh_in_another_unit_is_refused(cli, world, tmp_path, scale):
    shutil.copytree(world / "scenes", tmp_path / "scenes")
    for path in (tmp_path / "scenes").glob("train*.glb"):
        mesh = trimesh.load_mesh(path, process=False)
        mesh.apply_translation((-5, 5, 0))  # so that the starts still have floor under them
        mesh.apply_scale(scale).export(path)
    given = "--episodes", world / "train/train.json.gz", "--scenes", tmp_path / "scenes", "--out", tmp_path / "out"
    for command in ("evaluate", "forward", *given, "--no-report"), ("check", path):
        with pytest.raises(InputError, match=r"\.glb: measures .* not in metres"):
            cli(*command)


def test_a_sky_box_does_not_make_a_house_too_large(cli, world, tmp_path, capsys):
    house = trimesh.load_mesh(next((world / "scenes").glob("*.glb")), process=False)
    trimesh.Scene([house, trimesh.creation.box([900, 900, 900])]).export(tmp_path / "a.glb")
    cli("check", tmp_path / "a.glb", "--json")
    assert json.loads(capsys.readouterr().out)["metres"] == dict.fromkeys("xyz", 900)


@pytest.mark.parametrize(
    "change",
    ["camera_height=125", "agent_height=150", "agent_radius=10", "forward_step=25", "hfov=1.38", "turn_angle=0.26"],
)
def test_a_rig_in_centimetres_or_radians_is_refused(collect, change):
    with pytest.raises(InputError, match=f"{change.split('=')[0]} is in (metres|degrees)"):
        collect("--rig", f"small,{change}")


def test_a_camera_over_the_ceiling_is_refused(collect):
    with pytest.raises(InputError, match="camera_height of 3 m is outside the room"):
        collect("--rig", "small,camera_height=3")


def test_fractional_angles_are_walked_and_stored(collect):
    walks = collect("--rig", "small,hfov=69.4,turn_angle=22.5", "--noise", 0.3)
    assert (walks.rig.hfov, walks.rig.turn_angle) == (69.4, 22.5)
    turned = [math.degrees(math.remainder(change, math.tau)) for change in np.diff(walks.poses(0)[:, 3])]
    assert turned == pytest.approx([{1: 0, 2: 22.5, 3: -22.5}[action] for action in walks[0].actions[:-1]])


def test_a_whole_angle_is_the_same_however_it_is_typed(collect, tmp_path):
    collect("--rig", "small")
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    collect("--rig", "small,hfov=79.0,turn_angle=15.0")
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


@pytest.mark.parametrize("change", ["hfov=69.4", "turn_angle=22.5"])
def test_habitat_refuses_fractional_angles_by_name(collect, change):
    with pytest.raises(InputError, match=f"Habitat takes whole degrees.*{change.replace('=', ' is ')}"):
        collect("--rig", f"small,{change}", "--simulator", "habitat")


@pytest.mark.parametrize("command", ["houses", "collect", "evaluate", "score", "answer", "serve"])
def test_no_count_is_rounded(cli, command):
    counts = [found for found in parser(command).assemble_argument_collection() if found.hint in (int, int | None)]
    assert counts
    for option in counts:
        with pytest.raises(InputError, match=f"{option.name} takes a whole number, not 1.5"):
            cli(command, option.name, 1.5)


def test_a_whole_count_may_be_typed_as_a_float(collect):
    assert collect("--rig", "small", "--max-steps", "2.5e2").settings["max_steps"] == 250
