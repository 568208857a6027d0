"""Frames as cameras, Pillow and video files hand them over."""

from fractions import Fraction
from io import BytesIO

import av
import numpy as np
import pytest
from building import INSTRUCTION, RIG, small_policy
from PIL import Image

from geoscaffold.answering import Answerer
from geoscaffold.client import Client
from geoscaffold.errors import InputError
from geoscaffold.frames import read_frames, sample_frames
from geoscaffold.navigator import Navigator

CORNERS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 0]]], np.uint8)
PICTURE = CORNERS.repeat(RIG.height // 2, 0).repeat(RIG.width // 2, 1)
GREY = PICTURE[..., 1] // 2 + 60


def on_its_side():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(PICTURE)).save(file := BytesIO(), "PNG", exif=exif)
    return Image.open(file)


IMAGES = {mode: lambda mode=mode: Image.fromarray(PICTURE).convert(mode) for mode in ("P", "CMYK")}
IMAGES["turned"] = on_its_side


@pytest.fixture
def client(monkeypatch):
    """Its `sent` lists the pictures that the server would decode."""

    def request(self, method, path, body=None, kind=None):
        if "frames" in path:
            self.sent.append(np.array(Image.open(BytesIO(body))))
        return {"id": "1", "step": 0, "action": 1, "name": "forward", "probabilities": [], "latency_ms": 0}

    monkeypatch.setattr(Client, "_request", request)
    client = Client()
    client.sent = []
    client.reset(INSTRUCTION)
    return client


@pytest.fixture(scope="module")
def policy():
    return small_policy()


@pytest.mark.parametrize(
    "frame",
    [
        *(GREY / np.float32(255), GREY.astype(np.uint16) * 257, GREY > 99, PICTURE / 255, PICTURE[..., :2]),
        *(PICTURE.transpose(2, 0, 1), Image.fromarray(GREY.astype(np.uint16) * 257), Image.new("F", (8, 6), 0.5)),
    ],
    ids=["float", "16-bit", "boolean", "float colour", "two channels", "channels first", "I;16", "F"],
)
def test_a_frame_of_unknown_range_is_refused_by_client_and_navigator_alike(client, policy, frame):
    navigator = Navigator(policy)
    navigator.reset(INSTRUCTION)
    for act in client.act, navigator.act:
        with pytest.raises(ValueError, match=r"A frame (must be uint8|cannot be an image of mode)"):
            act(frame)
    assert not client.sent


def test_the_client_sends_grey_frames_as_they_are(client):
    for frame in GREY, GREY[..., None]:
        client.act(frame, lossless=True)
    assert [(sent == GREY[..., None]).all() for sent in client.sent] == [True, True]


@pytest.mark.parametrize("name", IMAGES)
def test_a_pillow_image_is_seen_as_it_looks(client, policy, name, monkeypatch):
    client.act(IMAGES[name](), lossless=True)
    np.testing.assert_array_equal(client.sent, [PICTURE])
    seen, encode = [], policy.encode
    monkeypatch.setattr(policy, "encode", lambda frames, *more: seen.append(frames.numpy()) or encode(frames, *more))
    navigator = Navigator(policy)
    navigator.reset(INSTRUCTION)
    navigator.act(IMAGES[name]())
    Answerer(policy).answer([IMAGES[name]()], ["Where?"], 1)
    np.testing.assert_array_equal(seen, [[PICTURE]] * 2)


def film(path, stored, degrees=0, hflip=False, vflip=False, aspect=1):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", 5, width=stored.shape[1], height=stored.shape[0], options={"crf": "1"})
        stream.set_display_rotation(degrees, hflip=hflip, vflip=vflip)
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(stored), format="rgb24")))
        video.mux(stream.encode())
    return path


def assert_plays_as_the_picture(path):
    for [frame] in list(read_frames(path)), sample_frames(path, 1):
        assert frame.shape == PICTURE.shape
        assert np.median(abs(frame.astype(int) - PICTURE).max(2)) < 5


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", ["", "hflip", "vflip"])
def test_a_video_is_turned_and_flipped_by_its_matrix(tmp_path, degrees, flip):
    """A player turns the stored frame anticlockwise, and then flips it."""
    unflipped = {"": PICTURE, "hflip": PICTURE[:, ::-1], "vflip": PICTURE[::-1]}[flip]
    stored = np.rot90(unflipped, -degrees // 90)
    assert_plays_as_the_picture(film(tmp_path / "a.mp4", stored, degrees, flip == "hflip", flip == "vflip"))


@pytest.mark.parametrize("degrees", [0, 90])
def test_a_videos_pixels_are_made_square(tmp_path, degrees):
    stored = np.rot90(PICTURE, -degrees // 90)
    assert_plays_as_the_picture(film(tmp_path / "wide.mp4", stored[:, ::2], degrees, aspect=2))
    assert_plays_as_the_picture(film(tmp_path / "narrow.mp4", stored.repeat(2, 1), degrees, aspect="1/2"))


def test_wide_pixels_count_towards_the_limit(tmp_path):
    with pytest.raises(InputError, match="over the limit"):
        sample_frames(film(tmp_path / "a.mp4", np.zeros((1000, 1000, 3), np.uint8), aspect=100), 1)
