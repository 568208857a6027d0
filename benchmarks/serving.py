"""What the server adds to each frame, and its memory over one long episode.

    python benchmarks/serving.py EXPORT IMAGE [--frames 10000]

A real `geoscaffold serve` runs in a second process, with clocks around the policy and the JPEG decoder. A STOP is
replaced by a step forward, so that the episode never ends.
"""

import argparse
import multiprocessing
import socket
import time
from contextlib import suppress
from dataclasses import replace
from io import BytesIO

import numpy as np
import psutil
from PIL import Image
from tqdm import trange

from geoscaffold.client import Client, ServerError

PARTS = ("policy", "JPEG decoding", "cropping and resizing")
SETTLING = 500  # frames left out of the times


def run_server(export, port, clocks):
    from geoscaffold.navigator import Navigator
    from geoscaffold.rig import Action
    from geoscaffold.serving import limits
    from geoscaffold.serving.serve import serve

    def clocked(function, part):
        def call(*arguments):
            wall, cpu = time.perf_counter(), time.process_time()
            result = function(*arguments)
            clocks[part] += time.perf_counter() - wall
            clocks[len(PARTS) + part] += time.process_time() - cpu
            return result

        return call

    def never_stop(navigator, frames, decide=Navigator.decide):
        decisions = decide(navigator, frames)
        for stream in [stream for stream in decisions if decisions[stream].action == Action.STOP]:
            navigator.override(Action.FORWARD, stream)
            decisions[stream] = replace(decisions[stream], action=Action.FORWARD)
        return decisions

    Navigator.decide = clocked(never_stop, 0)
    limits.read_rgb, limits.fit_frame = clocked(limits.read_rgb, 1), clocked(limits.fit_frame, 2)
    serve(export, port=port)


def measure(client, server, clocks, jpeg, frames):
    client.reset("Walk past the sofa, turn left at the door and stop beside the bed.")
    added, memory = [], {}
    for step in trange(1, frames + 1, unit="frame"):
        if step == SETTLING + 1:
            cpu, first = sum(server.cpu_times()[:2]), np.array(clocks)
        before, began = sum(clocks[:2]), time.perf_counter()
        client.act(jpeg)
        added.append(time.perf_counter() - began - (sum(clocks[:2]) - before))
        if step % (frames // 10) == 0:
            memory[step] = round(server.memory_info().rss / 2**20, 1)
    scale = 1000 / (frames - SETTLING)
    total, parts = scale * (sum(server.cpu_times()[:2]) - cpu), scale * (np.array(clocks) - first)[len(PARTS) :]
    print(
        "Server CPU per frame, ms:", *(f"{name} {value:.2f}," for name, value in zip(PARTS, parts, strict=True)), end=""
    )
    print(f" the rest {total - parts.sum():.2f}")
    print(f"Round trip less the policy and JPEG decoding, median: {1000 * np.median(added[SETTLING:]):.2f} ms")
    print("Resident MiB by frame:", memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("export")
    parser.add_argument("image", help="is sent as a 640x480 JPEG")
    parser.add_argument("--frames", type=int, default=10_000)
    options = parser.parse_args()
    if options.frames <= SETTLING:
        parser.error(f"--frames must be over {SETTLING}")
    Image.open(options.image).convert("RGB").resize((640, 480)).save(jpeg := BytesIO(), "JPEG")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    clocks = multiprocessing.RawArray("d", 2 * len(PARTS))
    server = multiprocessing.Process(target=run_server, args=(options.export, port, clocks))
    server.start()
    try:
        with Client(f"http://127.0.0.1:{port}", timeout=600) as client:
            while server.is_alive():
                with suppress(ServerError):
                    client.model()
                    break
                time.sleep(0.5)
            measure(client, psutil.Process(server.pid), clocks, jpeg.getvalue(), options.frames)
    finally:
        server.terminate()


if __name__ == "__main__":
    main()
