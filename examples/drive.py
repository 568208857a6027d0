"""Drive a robot from `geoscaffold serve`: each action becomes velocity commands, and any fault stops the robot.

    python examples/drive.py FRAMES "Walk to the sofa and stop." [--url URL] [--hfov DEGREES]

As it stands, it reads a folder of images and prints the commands. For a robot, replace `DryRun`.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path

from geoscaffold.client import FORWARD, LEFT, RIGHT, STOP, Client, ServerError

SPEED, TURN_RATE = 0.5, math.radians(30)  # metres and radians per second
PERIOD = 0.05  # seconds between commands; a base should stop by itself when they cease


class DryRun:
    """The two things that a robot has to do."""

    def __init__(self, folder):
        images = [path for path in Path(folder).iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png")]
        self.frames = iter(sorted(images, key=lambda path: (len(path.name), path.name)))
        self.last = None

    def look(self):
        """A fresh frame, as an RGB array or an image file's bytes; None if there is none. OpenCV's arrays are BGR."""
        path = next(self.frames, None)
        return path and path.read_bytes()

    def move(self, linear, angular):
        """Metres per second forwards and radians per second to the left, as in a ROS Twist."""
        if (linear, angular) != self.last:
            print(f"velocity {linear:+.2f} m/s {angular:+.2f} rad/s")
        self.last = linear, angular


def motion(action, rig):
    """The velocities, and the seconds for which to hold them, that make one of the steps the policy was trained on."""
    turning = math.radians(rig["turn_angle"]) / TURN_RATE
    return {
        FORWARD: (SPEED, 0.0, rig["forward_step"] / SPEED),
        LEFT: (0.0, TURN_RATE, turning),
        RIGHT: (0.0, -TURN_RATE, turning),
    }[action]


def drive(robot, client, instruction, hfov=None, max_steps=500, sleep=time.sleep):
    """Return whether the policy chose to stop. The robot stands still whenever it waits for the server."""
    try:
        robot.move(0.0, 0.0)
        rig = client.model()["rig"]
        client.reset(instruction, hfov)
        for _ in range(max_steps):
            frame = robot.look()
            if frame is None:
                break
            action = client.act(frame).action
            if action == STOP:
                return True
            linear, angular, seconds = motion(action, rig)
            commands = math.ceil(seconds / PERIOD)
            for _ in range(commands):  # by time alone; with odometry, go on until the step is made
                robot.move(linear, angular)
                sleep(seconds / commands)
            robot.move(0.0, 0.0)
        return False
    finally:
        robot.move(0.0, 0.0)  # after a timeout, a refusal or Ctrl-C too


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("frames")
    parser.add_argument("instruction")
    parser.add_argument("--url", default="http://127.0.0.1:5801")
    parser.add_argument("--hfov", type=float, help="the camera's horizontal field of view in degrees")
    parser.add_argument("--timeout", type=float, default=2.0, help="seconds to wait for an action")
    options = parser.parse_args()
    with Client(options.url, os.environ.get("GEOSCAFFOLD_TOKEN"), options.timeout) as client:
        try:
            arrived = drive(DryRun(options.frames), client, options.instruction, options.hfov)
        except ServerError as error:
            sys.exit(f"Stopped: {error}")
    print("The policy stopped." if arrived else "Stopped: out of frames or steps.")


if __name__ == "__main__":
    main()
