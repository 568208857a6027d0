"""The real transformers classes with small random weights, and SAM with its real ones."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from geoscaffold.annotation import models
from geoscaffold.data.packs import Recording
from geoscaffold.data.sources import open_trajectories
from geoscaffold.data.store import StoreWriter, claim_store
from geoscaffold.data.trajectories import Trajectory
from geoscaffold.errors import InputError
from geoscaffold.rig import Rig

FRAMES = [
    np.array(Image.fromarray(noise).resize((64, 48)))
    for noise in np.random.default_rng(0).integers(256, size=(5, 3, 4, 3), dtype=np.uint8)
]
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] . door doorway corridor hallway opening floor carpet rug stairs"


def save(folder, model_class, config, processor):
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def vit():
    return hf.Dinov2Config(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=56, out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )  # fmt: skip


@pytest.fixture(scope="module")
def depth_anything(tmp_path_factory):
    config = hf.DepthAnythingConfig(
        backbone_config=vit(), reassemble_hidden_size=16, neck_hidden_sizes=[8] * 4, fusion_hidden_size=8,
        head_hidden_size=8, depth_estimation_type="metric", max_depth=20, initializer_range=0.12,
    )  # fmt: skip
    processor = hf.DPTImageProcessor(size={"height": 56, "width": 56}, keep_aspect_ratio=True, ensure_multiple_of=14)
    return save(tmp_path_factory.mktemp("depth"), hf.DepthAnythingForDepthEstimation, config, processor)


@pytest.fixture(scope="module")
def zoedepth(tmp_path_factory):
    config = hf.ZoeDepthConfig(
        backbone_config=vit(), neck_hidden_sizes=[8] * 4, fusion_hidden_size=8, bottleneck_features=8,
        bin_embedding_dim=8, initializer_range=0.25,
    )  # fmt: skip
    processor = hf.ZoeDepthImageProcessor(size={"height": 56, "width": 56}, ensure_multiple_of=14)
    return save(tmp_path_factory.mktemp("zoe"), hf.ZoeDepthForDepthEstimation, config, processor)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    swin = hf.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4])
    bert = hf.BertConfig(
        vocab_size=1100, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    config = hf.GroundingDinoConfig(
        backbone_config=swin, text_config=bert, d_model=32, num_queries=4, encoder_layers=1, decoder_layers=2,
        encoder_ffn_dim=16, decoder_ffn_dim=16, encoder_attention_heads=2, decoder_attention_heads=2,
    )  # fmt: skip
    special = {"[CLS]": 101, "[SEP]": 102, ".": 1012}  # the model knows these by number
    tokenizer = hf.BertTokenizer(vocab={word: special.get(word, n) for n, word in enumerate(WORDS.split())})
    images = hf.GroundingDinoImageProcessor(size={"shortest_edge": 96, "longest_edge": 128})
    processor = hf.GroundingDinoProcessor(images, tokenizer)
    return save(tmp_path_factory.mktemp("detector"), hf.GroundingDinoForObjectDetection, config, processor)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    config = hf.SamConfig(
        vision_config={"hidden_size": 16, "output_channels": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
                       "image_size": 128, "mlp_dim": 16, "num_pos_feats": 16, "global_attn_indexes": [0],
                       "initializer_range": 0.2},
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 8},
        initializer_range=0.2,
    )  # fmt: skip
    images = hf.SamImageProcessor(size={"longest_edge": 128}, pad_size={"height": 128, "width": 128})
    return save(tmp_path_factory.mktemp("segmenter"), hf.SamModel, config, hf.SamProcessor(images))


@pytest.fixture
def masking(detector, segmenter):
    return ["--detector", detector, "--segmenter", segmenter]


def video(folder, frames):
    (folder / "walk" / "rgb").mkdir(parents=True)
    for step, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / "walk" / "rgb" / f"{step + 1}.png")
    record = {"id": 1, "video": "walk", "instructions": ["Go."], "actions": [-1] + [1] * (len(frames) - 1)}
    (folder / "annotations.json").write_text(json.dumps([record]))
    return folder


@pytest.mark.parametrize("name", ["depth_anything", "zoedepth"])
def test_depth_equals_the_stock_pipelines(cli, tmp_path, request, name):
    model = request.getfixturevalue(name)
    cli("annotate", video(tmp_path, FRAMES), "--targets", "depth", "--depth-model", model, "--batch-size", 2)
    source, pipeline = open_trajectories(tmp_path), hf.pipeline("depth-estimation", str(model), device="cpu")
    expected = np.array([pipeline(Image.fromarray(frame))["predicted_depth"] for frame in FRAMES])
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose(
        source.target("depth", 0, range(5)), expected.clip(min=0), atol=2e-3
    )  # rounding and batching
    assert (source.targets, source.generators("depth")) == ({"depth"}, {str(model): 5})


def test_wrong_models_are_refused_before_anything_is_replaced(cli, tmp_path, depth_anything, segmenter):
    command = "annotate", video(tmp_path / "data", FRAMES), "--targets", "depth", "--overwrite", "--depth-model"
    cli(*command, depth_anything)
    config = shutil.copytree(depth_anything, tmp_path / "relative") / "config.json"
    config.write_text(config.read_text().replace('"metric"', '"relative"'))
    for options, message in [
        ([config.parent], "relative depth, not metres"),
        ([segmenter], "is a sam model"),
        ([tmp_path], "cannot be loaded"),
        ([depth_anything, "--device", "gpu"], "'gpu' is not a device"),
    ]:
        with pytest.raises(InputError, match=message):
            cli(*command, *options)
    assert open_trajectories(tmp_path / "data").targets == {"depth"}


def test_only_the_walk_whose_frames_changed_is_estimated_again(cli, tmp_path, depth_anything, monkeypatch):
    model, data = shutil.copytree(depth_anything, tmp_path / "model"), video(tmp_path / "data", FRAMES[:2])
    shutil.copytree(data / "walk", data / "other")
    [record] = json.loads((data / "annotations.json").read_text())
    (data / "annotations.json").write_text(json.dumps([record, record | {"video": "other"}]))
    cli(*(command := ("annotate", data, "--targets", "depth", "--depth-model", model)))
    Image.fromarray(FRAMES[0]).save(data / "other" / "rgb" / "2.png")
    with pytest.raises(InputError, match="other frames than 1 of the trajectories have now, such as other"):
        cli("check", data)
    shown, depth = [], models.MetricDepth.depth
    monkeypatch.setattr(models.MetricDepth, "depth", lambda own, frames: shown.extend(frames) or depth(own, frames))
    cli(*command)
    cli("check", data)
    assert len(shown) == 2
    np.testing.assert_allclose(*open_trajectories(data).target("depth", 1, [0, 1]), atol=2e-3)
    (model / "config.json").write_text(
        (model / "config.json").read_text().replace('"max_depth": 20', '"max_depth": 80')
    )
    with pytest.raises(InputError, match=f"different {model}"):
        cli(*command)


def stock_mask(frame, phrases, detector, segmenter):
    """One frame and one prompt at a time, as the models' documentation shows."""
    image, processor = Image.fromarray(frame), hf.AutoProcessor.from_pretrained(detector)
    inputs = processor(images=image, text=[phrases], return_tensors="pt")
    outputs = hf.GroundingDinoForObjectDetection.from_pretrained(detector)(**inputs)
    [found] = processor.post_process_grounded_object_detection(outputs, threshold=0.3, target_sizes=[frame.shape[:2]])
    processor = hf.SamProcessor.from_pretrained(segmenter)
    inputs = processor(image, input_boxes=[found["boxes"].tolist()], return_tensors="pt")
    outputs = hf.SamModel.from_pretrained(segmenter)(**inputs, multimask_output=False)
    [masks] = processor.post_process_masks(outputs.pred_masks, inputs.original_sizes, inputs.reshaped_input_sizes)
    return masks.any(dim=0)[0].numpy()


def test_masks_agree_with_the_stock_recipe(cli, tmp_path, masking, detector, segmenter):
    options = "--targets", "connectivity", "traversability", "--connectivity-prompts", "Door.", "opening"
    cli("annotate", video(tmp_path, FRAMES), *masking, *options)
    source = open_trajectories(tmp_path)
    for name, phrases in [
        ("connectivity", ["door", "opening"]),
        ("traversability", ["floor", "carpet", "rug", "stairs"]),
    ]:
        [mask], expected = source.target(name, 0, [2]), stock_mask(FRAMES[2], phrases, detector, segmenter)
        assert 0.05 < expected.mean() < 0.95
        assert (mask == expected).mean() > 0.999


def test_frames_are_embedded_once_and_only_if_they_have_boxes(cli, tmp_path, masking, monkeypatch):
    none, one, embedded = torch.zeros(0, 4), torch.tensor([[5.0, 5, 40, 40]]), []
    boxes = {"connectivity": [none, one, none, none], "traversability": [none, one, one, none]}
    nothing = {name: [none] for name in boxes}
    monkeypatch.setattr(models.Detector, "boxes", lambda _, frames, *rest: boxes if len(frames) == 4 else nothing)
    embed = hf.SamModel.get_image_embeddings
    monkeypatch.setattr(
        hf.SamModel, "get_image_embeddings", lambda model, pixels: embedded.append(len(pixels)) or embed(model, pixels)
    )
    cli("annotate", video(tmp_path, FRAMES), *masking, "--targets", *boxes)
    assert embedded == [2]
    source = open_trajectories(tmp_path)
    assert [mask.any() for mask in source.target("connectivity", 0, range(5))] == [0, 1, 0, 0, 0]
    assert [mask.any() for mask in source.target("traversability", 0, range(5))] == [0, 1, 1, 0, 0]


def test_a_store_gets_only_what_it_lacks_and_keeps_it_unless_asked(cli, tmp_path, masking, detector, segmenter):
    with claim_store(tmp_path, Rig(64, 48), "train", 1, {}), StoreWriter(tmp_path) as writer:
        recording = Recording()
        recording.append(FRAMES[0], targets={"depth": np.ones((48, 64)), "traversability": np.eye(48, 64)})
        recording.append(FRAMES[1], targets={"depth": np.ones((48, 64))})
        writer.add(0, Trajectory("1", "a", ("Go.",), np.array([1, 0]), np.array([1, 0])), recording, "habitat")
    cli("annotate", tmp_path, *masking)
    source, both = open_trajectories(tmp_path), f"{detector} + {segmenter}"
    assert (source.generators("depth"), source.generators("connectivity")) == ({"habitat": 2}, {both: 2})
    assert source.generators("traversability") == {"habitat": 1, both: 1}
    exact, estimated = source.target("traversability", 0, [0, 1])
    assert (exact == np.eye(48, 64)).all()
    assert estimated.any()

    with pytest.raises(InputError, match="different prompts"):
        cli("annotate", tmp_path, *masking, "--connectivity-prompts", "door")
    with pytest.raises(InputError, match="over 256 tokens"):
        cli("annotate", tmp_path, *masking, "--connectivity-prompts", "door " * 300, "--overwrite")
    assert "connectivity" in open_trajectories(tmp_path).targets
    cli("annotate", tmp_path, *masking, "--connectivity-prompts", "door", "--overwrite")
    assert "connectivity" in open_trajectories(tmp_path).targets


# A frame, a box around its floor, a point on the floor and a point in the box that is not. Model-labelled.
REAL = {
    "rgbd/7scenes-kitchen": [
        ("frame-000150.color.jpg", (226, 313, 640, 480), (370, 420), (300, 350)),
        ("frame-000174.color.jpg", (76, 322, 500, 480), (200, 430), (120, 350)),
        ("frame-000198.color.jpg", (0, 313, 290, 480), (40, 440), (20, 330)),
    ],
    "walkthrough/images": [
        ("0.jpg", (0, 212, 410, 390), (200, 320), (310, 216)),
        ("17.jpg", (0, 205, 410, 390), (200, 320), (360, 216)),
        ("30.jpg", (0, 210, 410, 390), (200, 320), (100, 250)),
    ],
}


@pytest.mark.pretrained
@pytest.mark.parametrize("folder", REAL)
def test_real_sam_finds_the_floor_in_given_boxes(cli, shared, tmp_path, detector, monkeypatch, folder):
    names, boxes, inside, outside = zip(*REAL[folder], strict=True)
    frames = [np.array(Image.open(shared / folder / name)) for name in names]
    found = iter(torch.tensor(boxes).float())
    monkeypatch.setattr(
        models.Detector,
        "boxes",
        lambda *_: {"traversability": [next(found)[None]], "connectivity": [torch.zeros(0, 4)]},
    )
    wanted = "--targets", "connectivity", "traversability"
    cli("annotate", video(tmp_path, frames), *wanted, "--detector", detector, "--batch-size", 1)
    for mask, *points in zip(
        open_trajectories(tmp_path).target("traversability", 0, range(3)), inside, outside, strict=True
    ):
        scale = len(mask) / len(frames[0])
        assert [mask[int(y * scale), int(x * scale)] for x, y in points] == [True, False]
