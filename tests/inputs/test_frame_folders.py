"""Folders of frames and of depth maps, with what else people keep in them."""

import gzip
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from geoscaffold.data.depth import DepthData
from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.frames import in_order, read_frames

ROOM = np.linspace(1, 4, 80 * 80).reshape(80, 80)  # metres


def fill(folder, names):
    """Each picture's brightness is its place among the names."""
    folder.mkdir(parents=True, exist_ok=True)
    for place, name in enumerate(names):
        Image.new("I;16" if "depth" in name else "L", (64, 48), 10 * place).save(folder / name)
    return folder


def places(frames):
    return [round(frame.mean() / 10) for frame in frames]


@pytest.mark.parametrize(
    ("frames", "strays"),
    [
        (["1.jpg", "2.JPG", "10.png"], ["thumbnail.png", "Folder.jpg", "._1.jpg"]),
        (["frame-0.color.png", "frame-1.color.png"], ["frame-0.depth.png", "frame-1.depth.png"]),
        (["1700000000.05.png", "1700000000.1.png", "1700000000.25.png", "1700000000.5.png", "1700000001.png"], []),
        (["cam0.1.jpg", "cam0.2.jpg", "cam0.10.jpg", "cam0.11.jpg"], []),
        (["step_9_TURN_LEFT.png", "step_10_STOP.png"], []),
        (["a.jpg", "B.jpg"], []),
    ],
)
def test_frames_come_in_order_and_strays_stay_out(tmp_path, frames, strays):
    fill(tmp_path, frames + strays)
    (tmp_path / "3.jpg").mkdir()
    (tmp_path / "notes 4.txt").touch()
    assert places(read_frames(tmp_path)) == [*range(len(frames))]


@given(st.lists(st.integers(0, 10**6), min_size=1, unique=True), st.integers(0, 7), st.sampled_from([1, 1000]))
def test_the_order_is_that_of_the_numbers_however_they_are_padded(numbers, width, divisor):
    def name(number):
        return f"cam2_{number / divisor:0{width}.10g}.jpg"

    numbers = [*numbers, max(numbers) + 1000]  # so that times span a second
    assert in_order(map(name, numbers)) == [*map(name, sorted(numbers))]


@pytest.mark.parametrize("stray", ["2 (copy).jpg", "2 (1).jpg", "002.png", "preview_7.jpg"])
def test_a_stray_that_could_be_a_frame_is_named(cli, trained, tmp_path, stray):
    frames = fill(tmp_path / "walk/rgb", ["1.jpg", "2.jpg", stray])
    entry = {"id": 1, "video": "walk", "instructions": "Go.", "actions": [-1, 1, 1]}
    (tmp_path / "annotations.json").write_text(json.dumps([entry]))
    for command in ("check", tmp_path), ("navigate", trained / "export", frames, "--instruction", "Go."):
        with pytest.raises(InputError, match="rgb: ") as error:
            cli(*command)
        assert stray in str(error.value)


def test_a_moved_dataset_with_gzipped_parts_and_a_repeat(tmp_path):
    fill(tmp_path / "old/my walk/rgb", ["9.JPG", "10.JPG", "Thumbs.png"])
    entry = {"id": "1", "video": ".\\my walk\\", "instructions": ["ఎడమ"], "actions": [-1, 2]}
    for rank in range(2):
        (tmp_path / f"old/annotations_{rank}.json.gz").write_bytes(gzip.compress(json.dumps([entry]).encode()))
    data = open_trajectories(shutil.move(tmp_path / "old", tmp_path / "new place"))
    assert (len(data), data[1].labels.tolist(), places(data.rgb(1, [0, 1]))) == (2, [2, 0], [0, 1])
    assert data.notes() == ["Entries that repeat the video and actions of an earlier one: 1."]


def depths(parent, scale, arrays):
    folder = parent / "maps"
    for name, array in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, array)
    data = DepthData([folder], depth_scale=scale)
    data.setup("fit")
    return data.train_set.sources[0]


def test_camera_matrices_and_hidden_copies_are_no_depth_maps(tmp_path, recwarn):
    strays = {"intrinsics.npy": np.eye(3) + 1, "poses.npy": np.ones((9, 4, 4)), ".trash/1.npy": ROOM}
    found = depths(tmp_path, 0.001, {f"{n}.npy": 0 * ROOM for n in range(8)} | {"8.npy": 1000 * ROOM} | strays)
    assert len(found) == 9 and not recwarn
    np.testing.assert_allclose(found.read(8)[0], ROOM, rtol=1e-6)


@pytest.mark.parametrize(
    ("scale", "other", "message"),
    [
        (None, ROOM, "do not state their unit"),
        (0, ROOM, "must be positive"),
        (1, 1000 * ROOM, "2500 m in files such as theirs"),
    ],
)
def test_a_scale_that_is_absent_or_fits_only_some_files_is_refused(tmp_path, scale, other, message):
    with pytest.raises(InputError, match=message):
        depths(tmp_path, scale, {f"ours/{n}.npy": ROOM for n in range(9)} | {"theirs/0.npy": other})


@pytest.mark.parametrize(("scale", "values"), [(1, ROOM / 10), (10, ROOM)])
def test_metres_and_habitats_range_are_not_mixed_up_in_silence(tmp_path, scale, values):
    with pytest.warns(UserWarning, match="not like a room"):
        depths(tmp_path, scale, {"0.npy": values})
