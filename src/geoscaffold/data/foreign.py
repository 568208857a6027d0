"""Files and folders that people bring and that no command reads. Each function says what one is, after its name."""

import gzip
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

FRAMES = "Save its camera's frames as images or a video."
ROS_2 = f"is a ROS 2 bag, which geoscaffold does not read. {FRAMES}"
NO_ROUTES = "They have no instructions, so they cannot be used here."
LAYOUTS = "Trajectories are read from a store, or in StreamVLN's or JanusVLN's layout."

# By the bytes at an offset.
SIGNATURES = {
    (0, b"#ROSBAG"): f"is a ROS 1 bag, which geoscaffold does not read. {FRAMES}",
    (0, b"\x89MCAP"): f"is an MCAP recording, as in a ROS 2 bag, which geoscaffold does not read. {FRAMES}",
    (0, b"SQLite format 3"): "is an SQLite database, as in a ROS 2 bag, which geoscaffold does not read.",
    (0, b"rosbag2_bagfile_information"): ROS_2,
    (0, b"TESM"): "is a Habitat navmesh. Check the scene beside it.",
    (0, b"\x93NUMPY"): "is a NumPy array. Stage I trains on a folder of them, if they are depth maps.",
    (0, b"\x89HDF"): "is an HDF5 file, which geoscaffold does not read.",
    (0, b"ARROW1"): "is an Arrow file. If it is a shard of a store, check the store's folder.",
    (0, b"PK\x03\x04"): "is a zip archive, or PyTorch or NumPy data saved as one. Unpack a download first.",
    (257, b"ustar"): "is a tar archive. Unpack it first.",
    (8, b'{"__metadata__"'): "is a safetensors file of weights. Check the export's folder.",
}
# By keys of the document, or else of its first record.
DOCUMENTS = {
    ("goal_image_id",): f"holds Habitat's InstanceImageNav episodes. {NO_ROUTES}",
    ("object_category",): f"holds Habitat's ObjectNav episodes. {NO_ROUTES}",
    ("category_to_task_category_id",): f"is the index of Habitat's ObjectNav episodes. {NO_ROUTES}",
    ("start_position", "question"): f"holds Habitat's EQA episodes. {NO_ROUTES}",
    ("scan", "path", "heading"): "holds R2R or RxR routes on Matterport's graph. Take the VLN-CE version of them.",
    ("video_id", "q", "a", "frames"): f"holds NaVILA's annotations, which geoscaffold does not read. {LAYOUTS}",
}
# By a file inside.
FOLDERS = {
    "meta/info.json": f"is a LeRobot data set, as InternData-N1 is, whose actions geoscaffold does not read. {LAYOUTS}",
    "*.mcap": ROS_2,
    "*.db3": ROS_2,
    "*.bag": f"holds ROS 1 bags, which geoscaffold does not read. {FRAMES}",
    "model*.safetensors": "is a transformers model, and no export. Train from it with model.backbone.weights.",
}
DEPTH = 3  # how many folders down a data set is looked for


def first_bytes(path: Path) -> bytes:
    """Unpacked, if the file is gzipped."""
    with suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(path) as unpacked:
        return unpacked.read(512)
    with path.open("rb") as file:
        return file.read(512)


def foreign_file(path: Path) -> str | None:
    head = first_bytes(path)
    return next((what for (offset, mark), what in SIGNATURES.items() if head.startswith(mark, offset)), None)


def foreign_document(document: Any) -> str | None:
    records = document.get("episodes") if isinstance(document, dict) else document
    records = records if isinstance(records, list) and records else [document]
    keys = records[0].keys() if isinstance(records[0], dict) else set()
    if {"instruction", "start_position"} <= keys or {"video", "actions"} <= keys:  # ours, whatever else they have
        return None
    if known := next((what for marks, what in DOCUMENTS.items() if set(marks) <= keys), None):
        return known
    if "start_position" in keys and not any(isinstance(record, dict) and "instruction" in record for record in records):
        return f"holds episodes of another Habitat task, such as PointNav or ImageNav. {NO_ROUTES}"
    return None


def foreign_folder(folder: Path) -> str | None:
    for pattern, what in FOLDERS.items():
        if any(folder.glob(pattern)):
            return what
    for depth in range(1, DEPTH + 1):  # LeRobot's come one for each scene
        if found := min(folder.glob("*/" * depth + "meta/info.json"), default=None):
            return f"its folder {found.parents[1].relative_to(folder)} {FOLDERS['meta/info.json']}"
    return None
