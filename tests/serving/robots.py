"""The requests that robots make, for the tests of the server."""

import json
import socket
from io import BytesIO

import numpy as np
from building import INSTRUCTION, random_walk
from PIL import Image

FRAMES = random_walk(12)[0]


def encoded(image, format="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := BytesIO(), format, **options)
    return file.getvalue()


def start(http, **body):
    reply = http.post("/episodes", json={"instruction": INSTRUCTION, **body})
    assert reply.status_code == 201
    return f"/episodes/{reply.json()['id']}"


def post(http, episode, step, data):
    return http.post(f"{episode}/frames", params={"step": step}, content=data)


def go2(http, rgb, reset):
    """The Go2 client's request, and the RGB frame that it carries."""
    jpeg = encoded(np.ascontiguousarray(rgb[..., ::-1]), "JPEG")
    files = {"image": ("rgb_image", jpeg, "image/jpg")}
    reply = http.post("/eval_vln", files=files, data={"json": json.dumps({"reset": reset})})
    return reply, np.array(Image.open(BytesIO(jpeg)))[..., ::-1].copy()


def connect(port, sent=""):
    """A connection that sends this much and then falls silent."""
    link = socket.create_connection(("127.0.0.1", port), 60)
    link.sendall(sent.encode())
    return link


def head(episode, length):
    return f"POST {episode}/frames?step=0 HTTP/1.1\r\nHost: robot\r\nContent-Length: {length}\r\n\r\n"


def agree(steps, decisions):
    assert [step["action"] for step in steps] == [decision.action for decision in decisions]
    found, expected = [step["probabilities"] for step in steps], [decision.probabilities for decision in decisions]
    np.testing.assert_allclose(found, expected, atol=1e-5)
