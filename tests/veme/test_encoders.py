"""The adapters against the outside packages' own classes. VGGT's and Sonata's tests run where those are installed."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional as F

from geoscaffold.errors import InputError
from geoscaffold.methods.veme.encoders import build, encoder_class

TOWER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
FRAMES = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), dtype=np.uint8)


def loaded(name, weights, config=None):
    encoder = build({"name": name, "frozen": True, "config": config or encoder_class(name).configuration(str(weights))})
    encoder.load(str(weights))
    return encoder


def pooled(patches, side):
    return F.avg_pool2d(patches.mT.unflatten(2, (side, side)), 2).flatten(2).mT


@torch.no_grad()
def test_depth_anything_gives_what_its_own_depth_head_reads(tmp_path):
    tower = transformers.Dinov2Config(**TOWER, out_indices=[1, 2], reshape_hidden_states=False)
    sizes = {"reassemble_hidden_size": 16, "neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 1]}
    model = transformers.DepthAnythingForDepthEstimation(
        transformers.DepthAnythingConfig(backbone_config=tower, **sizes)
    )
    model.eval().save_pretrained(tmp_path)
    normal = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    pixels = transformers.DPTImageProcessor(do_resize=False, **normal)(list(FRAMES), return_tensors="pt").pixel_values
    expected = pooled(model.backbone(pixels).feature_maps[-1][:, 1:], 4)
    torch.testing.assert_close(loaded("depth-anything", tmp_path)(torch.from_numpy(FRAMES), (2, 2)), expected)
    with pytest.raises(InputError, match="holds a depth_anything model, but this encoder is siglip"):
        loaded("siglip", tmp_path)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "weights"), [("dinov2", "facebook/dinov2-small"), ("siglip", "google/siglip-base-patch16-224")]
)
@torch.no_grad()
def test_published_encoders_match_their_stock_processors_and_models(name, weights):
    frames, side = FRAMES.repeat(7, 1).repeat(7, 2), 16 if name == "dinov2" else 14
    processor = transformers.AutoImageProcessor.from_pretrained(weights, do_resize=False)
    model = transformers.AutoModel.from_pretrained(weights)
    states = getattr(model, "vision_model", model)(processor(list(frames), return_tensors="pt").pixel_values)
    found = loaded(name, weights)(torch.from_numpy(frames), (side // 2, side // 2))
    torch.testing.assert_close(found, pooled(states.last_hidden_state[:, -side * side :], side), atol=2e-3, rtol=0)


@torch.no_grad()
def test_vggt_encodes_each_frame_alone_with_its_own_aggregator(tmp_path):
    options = {"embed_dim": 384, "depth": 2, "num_heads": 6, "patch_embed": "dinov2_vits14_reg", "init_values": 1.0}
    theirs = pytest.importorskip("vggt.models.aggregator").Aggregator(**options).eval()
    save_file({f"aggregator.{k}": v for k, v in theirs.state_dict().items()}, tmp_path / "model.safetensors")
    ours = loaded("vggt", tmp_path, {"size": [28, 28], "options": options})
    frames = torch.from_numpy(FRAMES[:, :28, :28])
    for frame, found in zip(frames, ours(frames, (2, 2)), strict=True):
        layers, start = theirs(frame.permute(2, 0, 1)[None, None] / 255)
        torch.testing.assert_close(found, layers[-1][0, 0, start:], atol=1e-3, rtol=0)


@torch.no_grad()
def test_sonata_gives_the_mean_of_its_own_features_and_the_same_each_time(tmp_path):
    sonata, device = pytest.importorskip("sonata"), "cuda" if torch.cuda.is_available() else "cpu"
    config = {"in_channels": 9, "enc_depths": (1, 1), "enc_channels": (16, 32), "enc_num_head": (1, 2), "stride": (2,)}
    config |= {"enc_patch_size": (1024, 1024), "enc_mode": True, "enable_flash": False, "mask_token": True}
    theirs = sonata.model.PointTransformerV3(**config).eval()
    torch.save({"config": config, "state_dict": theirs.state_dict()}, tmp_path / "tiny.pth")
    ours, random = loaded("sonata", tmp_path / "tiny.pth").to(device), np.random.default_rng(0)
    places = np.indices((6, 6, 4)).reshape(3, -1).T * 0.031 + 3  # one to a cell
    cloud = np.hstack([places, random.random((144, 6))]).astype(np.float32)
    given = {"coord": cloud[:, :3].copy(), "color": 255 * cloud[:, 3:6], "normal": cloud[:, 6:]}
    expected = theirs.to(device)({k: v.to(device) for k, v in sonata.transform.default()(given).items()}).feat.mean(0)
    crowded = random.random((3000, 9), np.float32) / 4
    found = ours([cloud, crowded, crowded, cloud[:1]], 4096)
    torch.testing.assert_close(found[0], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(found[1], found[2], atol=1e-4, rtol=0)
