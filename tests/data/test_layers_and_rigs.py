"""Which of `annotate`'s layers are still read when their source's rig has changed."""

import shutil

import pytest

from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.files import read_json, write_json
from geoscaffold.targets import TARGETS


@pytest.fixture(scope="module")
def replayed(cli, world, tmp_path_factory):
    out = tmp_path_factory.mktemp("replayed")
    place = "--episodes", world / "train/train.json.gz", "--scenes", world / "scenes", "--workers", 1
    cli("collect", *place, "--out", out, "--rig", "small,turn_angle=30", "--limit", 1, "--no-targets")
    cli("annotate", out, *place)
    return out


@pytest.mark.parametrize("layer", [*TARGETS, "replay", "labels"])
@pytest.mark.parametrize("change", [{"turn_angle": 15}, {"turn_angle": 15, "hfov": 90}], ids=["turn", "camera"])
def test_only_a_models_estimates_outlast_another_turn_angle(cli, replayed, tmp_path, layer, change):
    source = shutil.copytree(replayed, tmp_path / "walks")
    manifest = (source / "targets/replay").rename(source / "targets" / layer) / "manifest.json"
    header = read_json(manifest)
    header["settings"]["rig"] |= change
    write_json(manifest, header)
    if layer in TARGETS and "hfov" not in change:
        cli("check", source, "--quick")
        assert open_trajectories(source).target(layer, 0, [0])[0].shape == (48, 64)
    else:
        with pytest.raises(InputError, match=f"{layer}: was made for another rig"):
            cli("check", source, "--quick")
        assert not open_trajectories(source).layers
