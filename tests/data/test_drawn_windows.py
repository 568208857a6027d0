"""Which windows training draws, and `data.mirror` against what the simulator renders in a really mirrored house."""

import math

import numpy as np
import trimesh

from geoscaffold.data.episodes import Episode
from geoscaffold.data.loading import Draw
from geoscaffold.data.mirror import Mirrored
from geoscaffold.data.sources import open_trajectories
from geoscaffold.data.windows import NavigationData
from geoscaffold.rig import Action
from geoscaffold.schedule import DialogueSettings
from geoscaffold.simulators.embedded import EmbeddedSimulator


def test_mirrored_actions_walk_a_mirrored_house_to_the_mirrored_views(world, store, tmp_path):
    walks = Mirrored(open_trajectories(store))
    walk, poses = walks[0], walks.poses(0)
    scene = trimesh.load_scene(world / "scenes" / walk.scene, process=False)
    for mesh in scene.geometry.values():
        mesh.apply_transform(np.diag([-1.0, 1, 1, 1]))
    scene.export(tmp_path / walk.scene)
    simulator = EmbeddedSimulator(tmp_path, walks.rig, True)
    seen = simulator.reset(Episode("", walk.scene, "", tuple(poses[0, :3]), poses[0, 3]))
    for step, action in enumerate(walk.actions[:-1]):
        assert math.dist(seen.position, poses[step, :3]) < 0.01
        assert (seen.rgb == walks.rgb(0, [step])[0]).all(2).mean() > 0.98
        assert (abs(seen.targets["depth"] - walks.target("depth", 0, [step])[0]) < 0.01).mean() > 0.98
        seen = simulator.step(Action(action))


def test_about_half_of_the_training_draws_are_mirrored_and_none_in_validation(store):
    data = NavigationData([store], mirror=True)
    data.open(DialogueSettings(window=1), {})
    plain = data.val_set[[Draw(0, 0, None, True)]].frames[0]
    drawn = data.train_set[[Draw(0, 0, (0, 0, place), True) for place in range(100)]].frames
    same, flipped = ((drawn == frame).flatten(1).all(1).sum() for frame in (plain, plain.flip(1)))
    assert (plain.numpy() == open_trajectories(store).rgb(0, [0])[0]).all()
    assert same + flipped == 100 and 35 < flipped < 65


def test_first_windows_leaves_out_the_rest_of_each_walk_in_training_only(store):
    data = NavigationData([store], [store], first_windows=2)
    data.open(DialogueSettings(window=3), {})
    lengths = open_trajectories(store).lengths
    drawn = data.train_set[[Draw(0, sample, None, True) for sample in range(data.train_set.sizes[0])]]
    assert [window.start for window in drawn.windows] == [0, 3] * len(lengths)
    assert data.val_set.sizes == [sum(math.ceil(length / 3) for length in lengths)]
