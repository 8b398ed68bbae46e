import io
import math

import fake_hub
import numpy as np
import PIL.Image
import pyarrow
import pytest
import torch
from helpers import read_lines
from torch import nn

from experiments.rlgssl import __main__ as rlgssl
from experiments.rlgssl import images, losses

LOG = math.log
UNLABELLED, LABELLED = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([[0.2, 0.8]]).log()
# The student returns its input as logits, so it gives (0.5, 0.5) on the even mix, whose label is (0.3, 0.7).
BATCH = losses.Batch(LABELLED, torch.tensor([[0.0, 1.0]]), UNLABELLED, torch.tensor([[0.6, 0.4]]).log(), mu=0.5)
UNIFORM_KL = 0.5 * LOG(0.5 / 0.8) + 0.5 * LOG(0.5 / 0.2)
SUPERVISED = -LOG(0.8)
CONSISTENCY = 0.8 * LOG(0.8 / 0.6) + 0.2 * LOG(0.2 / 0.4)
JS = (0.5 * LOG(0.5 / 0.4) + 0.5 * LOG(0.5 / 0.6) + 0.3 * LOG(0.3 / 0.4) + 0.7 * LOG(0.7 / 0.6)) / 2
WORKED = {  # the factors on the three terms
    "rlgssl": (0.04, 1, 1),
    "flipped": (-0.04, 1, 1),
    "no_rl": (0, 1, 1),
    "no_sup": (0.04, 0, 1),
    "no_cons": (0.04, 1, 0),
    "no_ema": (0.04, 1, 1),
    "no_mixup": ((0.8 - 0.6) ** 2, 1, 1),
    "reward_1": (-1, 1, 1),
    "mu_0": ((0.2 - 0) ** 2, 1, 1),
    "reward_kl": (0.3 * LOG(0.3 / 0.5) + 0.7 * LOG(0.7 / 0.5), 1, 1),
    "reward_js": (JS, 1, 1),
    "no_sg": (0.04, 1, 1),
}


@pytest.mark.parametrize("name", losses.VARIANTS)
def test_each_variants_loss_has_its_worked_value(name):
    rl, supervised, consistency = WORKED[name]
    expected = rl * UNIFORM_KL + 0.3 * supervised * SUPERVISED + 0.7 * consistency * CONSISTENCY
    assert losses.rlgssl_loss(nn.Identity(), BATCH, losses.VARIANTS[name], 0.3, 0.7) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("name", "R"), [("no_mixup", -((0.8 - 0.9) ** 2)), ("mu_0", -0.04), ("rlgssl", -(0.05**2))])
def test_the_mix_weighs_the_unlabelled_image_by_mu(name, R):
    batch = BATCH._replace(teacher_logits=torch.tensor([[0.9, 0.1]]).log())
    assert losses.rlgssl_loss(nn.Identity(), batch, losses.VARIANTS[name], 0, 0) == pytest.approx(-R * UNIFORM_KL, 1e-4)


def test_each_baselines_loss_has_its_worked_value():
    assert losses.baseline_loss(nn.Identity(), BATCH, "supervised", 1) == pytest.approx(SUPERVISED)
    expected = SUPERVISED + 100 * math.exp(-1.25) * 0.2**2
    assert losses.baseline_loss(nn.Identity(), BATCH, "mean_teacher", 0.5) == pytest.approx(expected, 1e-5)
    pair = BATCH._replace(x_l=torch.cat([UNLABELLED, LABELLED]), y_l=torch.eye(2), mu=0.25)  # odds of 4 become 2
    expected = -0.75 * LOG(2 / 3) - 0.25 * LOG(1 / 3)
    assert losses.baseline_loss(nn.Identity(), pair, "mixup", 1) == pytest.approx(expected)


def test_the_printed_term_flattens_the_flipped_one_sharpens_and_only_no_sg_trains_through_the_reward():
    def gradient(name):
        student = nn.Linear(2, 2)
        student.weight.data, student.bias.data = torch.eye(2), torch.zeros(2)
        losses.rlgssl_loss(student, BATCH, losses.VARIANTS[name], 0, 0).backward()
        return student.bias.grad[0].item()  # of the class that it favours

    assert gradient("rlgssl") == pytest.approx(0.04 * (0.8 - 0.5), 1e-4) == -gradient("flipped")
    assert gradient("no_sg") == pytest.approx(0.04 * 0.3 + UNIFORM_KL * 2 * 0.2 * 0.25, 1e-4)


def test_the_teacher_is_a_mean_and_then_a_moving_average():
    student, teacher = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    for step, value, ema, expected in [(0, 1, True, 1), (1, 2, True, 1.5), (2, 6, True, 3), (5000, 1003, True, 4)]:
        student.weight.data.fill_(value)
        losses.follow(teacher, student, step, ema)
        assert teacher.weight.item() == pytest.approx(expected)
    losses.follow(teacher, student, 5001, ema=False)
    assert teacher.weight.item() == 1003


def test_cnn13_has_its_layers():
    model = images.network("cnn13", 3, 10)
    shapes = [(m.out_channels, m.kernel_size[0], m.padding[0]) for m in model if isinstance(m, nn.Conv2d)]
    assert shapes == [(128, 3, 1)] * 3 + [(256, 3, 1)] * 3 + [(512, 3, 0), (256, 1, 0), (128, 1, 0)]
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.parametrize(("dataset", "views"), [("cifar10", 50), ("svhn", 25)])
def test_augmentation_shifts_and_mirrors_only_where_the_class_survives(dataset, views):
    torch.manual_seed(0)
    image = torch.randn(1, 3, 8, 8)
    padded = nn.functional.pad(image, [2] * 4, mode="reflect")[0]
    crops = torch.stack([padded[:, i : i + 8, j : j + 8] for i in range(5) for j in range(5)])
    expected = torch.cat([crops, crops.flip(3)])[:views].unique(dim=0)
    assert torch.equal(images.augment(image.repeat(1000, 1, 1, 1), images.SOURCES[dataset]).unique(dim=0), expected)


@pytest.mark.parametrize(
    ("dataset", "name", "config", "image", "label"),
    [
        ("cifar10", "uoft-cs/cifar10", "plain_text", "img", "label"),
        ("cifar100", "uoft-cs/cifar100", "cifar100", "img", "fine_label"),
        ("svhn", "ufldl-stanford/svhn", "cropped_digits", "image", "label"),
    ],
)
def test_cnn13_trains_on_local_files_with_the_hubs_schema(tmp_path, monkeypatch, dataset, name, config, image, label):
    import datasets

    def row(i):
        PIL.Image.fromarray(np.full((32, 32, 3), (i, 99 - i, i % 3), np.uint8)).save(png := io.BytesIO(), "png")
        return {image: {"bytes": png.getvalue(), "path": None}, label: i % 4, "coarse_label": 0}

    kinds = {image: datasets.Image(), label: datasets.ClassLabel(4), "coarse_label": datasets.ClassLabel(1)}
    splits = {"train": list(map(row, range(8))), "test": list(map(row, range(8, 11)))}
    schema = pyarrow.schema(datasets.Features(kinds).arrow_schema)
    fake_hub.repository(tmp_path, name, config, splits, schema=schema)
    monkeypatch.chdir(tmp_path)
    flags = f"--dataset {dataset} --labels 4 --batch_size 4 --pretrain_epochs 1 --epochs 1".split()
    (x, y), (test_x, _) = images.load_images(dataset, "")
    assert (x.shape, test_x.shape, y.tolist()) == ((8, 3, 32, 32), (3, 3, 32, 32), [0, 1, 2, 3] * 2)
    assert x[:, 0, 5, 5].tolist() == pytest.approx([(i - 3.5) / 5.25**0.5 for i in range(8)], abs=1e-3)
    rlgssl.main(flags)
    assert [line["epoch"] for line in read_lines(*tmp_path.glob("runs/rlgssl/*/metrics.jsonl"))] == [1, 2]


def test_it_learns_digits_and_a_sweep_reuses_finished_runs(tmp_path, capsys):
    flags = ["--pretrain_epochs", "6", "--epochs", "3", "--out", str(tmp_path)]
    rlgssl.main(flags)
    [first] = tmp_path.glob("*/metrics.jsonl")
    written = first.stat().st_mtime_ns
    assert read_lines(first)[-1]["test_error"] < 60
    rlgssl.main([*flags, "--lambda1", "0.1", "1"])
    assert len(list(tmp_path.glob("*/finished"))) == 2 and first.stat().st_mtime_ns == written
    assert "rlgssl, lambda1 1, lambda2 0.1" in capsys.readouterr().out.splitlines()[-1]
    assert (tmp_path / "results.png").exists()


def test_the_loop_adds_the_rl_term_after_pretraining_and_its_sign_sets_the_confidence():
    cfg = rlgssl.configure(["--pretrain_epochs", "3", "--epochs", "3"])
    digits = images.load_images("digits", "")
    printed, without, flipped = (
        list(rlgssl.train(cfg, digits, method, 0.1, 0.1, seed=1)) for method in ("rlgssl", "no_rl", "flipped")
    )
    assert printed[:3] == without[:3] == flipped[:3]
    assert printed[-1]["confidence"] < without[-1]["confidence"] < flipped[-1]["confidence"]


@pytest.mark.parametrize(("method", "sees_them"), [("supervised", False), ("mixup", False), ("mean_teacher", True)])
def test_unlabelled_images_change_nothing_for_a_supervised_baseline(monkeypatch, method, sees_them):
    cfg = rlgssl.configure(["--pretrain_epochs", "1", "--epochs", "1"])
    (x, y), test = images.load_images("digits", "")
    labelled = images.choose_labelled(y, cfg.labels)
    monkeypatch.setattr(rlgssl, "choose_labelled", lambda y, labels: labelled)
    changed = 5 - 3 * x
    changed[labelled] = x[labelled]
    before, after = (list(rlgssl.train(cfg, [(each, y), test], method, 0, 0, seed=1)) for each in (x, changed))
    assert (before != after) == sees_them


@pytest.mark.parametrize("flags", ["--labels 55", "--labels 5000", "--method best", "--network cnn13", "--epochs 0"])
def test_a_bad_flag_is_named(tmp_path, flags):
    with pytest.raises(SystemExit, match=flags.split()[0]):
        rlgssl.main([*flags.split(), "--out", str(tmp_path)])
