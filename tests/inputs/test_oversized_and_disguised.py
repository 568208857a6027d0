"""Input that is too large, or is not what its name says, and text that spells control tokens."""

import gzip
import os
import resource
import struct
import sys
import tracemalloc
import zlib
from io import BytesIO

import av
import numpy as np
import pyarrow as pa
import pytest
from building import FAMILIES, small_policy
from PIL import Image
from pyarrow import parquet

from geoscaffold.errors import InputError
from geoscaffold.frames import sample_frames, write_video

CAP = 2**30  # bytes


def spaces_gzipped(path):
    path.write_bytes(gzip.compress(b" " * 2**24) * 200)


def sparse(path):
    with path.open("wb") as file:
        file.truncate(3 * 2**30)


def one_value_repeated(path):
    column = pa.DictionaryArray.from_arrays(np.zeros(30_000, np.int32), ["x" * 2**17])
    parquet.write_table(pa.table({"id": column}), path, store_schema=False)


def stating_a_vast_size(path):
    Image.new("RGB", (1, 1)).save(path)
    data, header = path.read_bytes(), b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.json.gz", spaces_gzipped),
        ("a.json", sparse),
        ("a.parquet", one_value_repeated),
        ("a.png", stating_a_vast_size),
    ],
)
def test_oversized_files_are_refused_under_a_memory_cap(shell, tmp_path, name, write):
    write(tmp_path / name)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    capped = {"env": environment, "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))}
    said = shell("check", tmp_path / name, **capped).stderr
    assert said.startswith(f"error: {tmp_path / name}: ") and "the limit of" in said


def test_a_video_cannot_grow_past_the_limit_after_its_first_frame(cli, tmp_path):
    with av.open(str(tmp_path / "a.avi"), "w") as video:
        stream = video.add_stream("mjpeg", 5, width=64, height=64, pix_fmt="yuvj420p")
        video.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8), format="rgb24")))
        Image.new("L", (8100, 8100)).save(file := BytesIO(), "JPEG")
        packet = av.Packet(file.getvalue())
        packet.stream, packet.pts, packet.dts = stream, 1, 1
        video.mux(packet)
    with pytest.raises(InputError, match=r"a\.avi: "):
        cli("check", tmp_path / "a.avi")


def test_large_frames_are_shrunk_one_by_one(cli, talker, tmp_path):
    for number in range(24):
        Image.new("RGB", (1000, 1000)).save(tmp_path / f"{number}.jpg")
    command = "answer", talker, "--video", tmp_path, "--question", "Where?", "--max-tokens", 1
    cli(*command, "--frames", 1)  # so that no import is counted
    tracemalloc.start()
    cli(*command, "--frames", 24)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 3_000_000


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("playlist.mp4", "ffconcat version 1.0\nfile real.mp4\n", "not a readable video"),
        ("notes.txt", "Walk to the sofa.\n" * 3000, "holds no video"),
        ("photo.jpg", "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "PostScript"),
    ],
    ids=["playlist", "text", "postscript"],
)
def test_a_file_in_disguise_opens_no_other_file_or_program(tmp_path, monkeypatch, name, text, message):
    monkeypatch.chdir(tmp_path)
    with write_video(tmp_path / "real.mp4", 64, 48, 5) as add:
        add(np.zeros((48, 64, 3), np.uint8))
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        sample_frames(tmp_path.joinpath(name).relative_to(tmp_path), 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_instruction_question_or_answer_becomes_a_control_token(family):
    policy = small_policy(family)
    tokenizer, dialogue = policy.backbone.tokenizer, policy.dialogue
    controls = tokenizer.get_added_vocab()
    assert {"<geo_1>", dialogue.chat.end, dialogue.chat.frame_token} <= controls.keys()
    every = "".join(controls)
    for build in lambda text: dialogue.first_step(text, 2), lambda text: dialogue.exchange(1, [(text, text)] * 2):
        plain, odd = ([id for id in build(text).ids if id in controls.values()] for text in ("go", every))
        assert odd == plain
        assert every in tokenizer.decode(build(every).ids)
