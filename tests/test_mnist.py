"""The MNIST example, on made-up digits, so that it needs neither mlxtend nor a download."""

import copy
import gzip
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import DEVICE, LOWERED, TARGETS, Model, assert_same, compare, compiled_runs, lowerings, state

from examples.mnist import __main__ as example
from examples.mnist import data, tied
from examples.mnist.model import BatchLoop, Net, TiedNet
from examples.spiking import __main__ as spiking

FUNCTIONAL = "aten._native_batch_norm_legit_functional"


def idx(tensor):
    return struct.pack(f">HBB{tensor.dim()}I", 0, 8, tensor.dim(), *tensor.shape) + tensor.numpy().tobytes()


def write_digits(directory, gzipped=False):
    """Noise, with a bright bar whose height tells the label. Returns each split's pixels and labels."""
    splits = {}
    for split, count in [("train", 300), ("t10k", 250)]:
        labels = torch.randint(10, (count,), dtype=torch.uint8)
        pixels = torch.randint(64, (count, 28, 28), dtype=torch.uint8)
        pixels[torch.arange(28) // 2 - 2 == labels[:, None]] = 255
        for name, tensor in [(f"{split}-images-idx3-ubyte", pixels), (f"{split}-labels-idx1-ubyte", labels)]:
            content = gzip.compress(idx(tensor)) if gzipped else idx(tensor)
            (directory / (f"{name}.gz" if gzipped else name)).write_bytes(content)
        splits[split] = pixels, labels
    return splits


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Digits that a few steps are enough to learn."""
    write_digits(tmp_path)
    monkeypatch.setattr(example, "STEPS", 40)
    monkeypatch.setattr(example, "RECALIBRATION_BATCHES", 3)
    monkeypatch.setattr(tied, "STEPS", 30)
    return tmp_path


@pytest.mark.parametrize("gzipped", [False, True])
def test_idx_files_are_read(tmp_path, gzipped):
    splits = write_digits(tmp_path, gzipped)
    for digits, (pixels, labels) in zip(data.load(tmp_path), splits.values(), strict=True):
        torch.testing.assert_close(data.brightness(digits.images), pixels[:, None] / 255)
        torch.testing.assert_close(digits.labels, labels.long())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: b"", "header"),
        (lambda raw: b"<html>Not found</html>", "header"),
        (lambda raw: raw[:6], "header"),
        (lambda raw: raw[:-1], r"holds 249 values, but its header gives the shape \[250\]"),
        (lambda raw: gzip.compress(raw)[:-12], "Cannot read"),
        (lambda raw: raw[:-1] + b"\x0a", "go up to 10"),
        (lambda raw: idx(torch.zeros(200, dtype=torch.uint8)), r"images \[250, 28, 28\] and labels \[200\]"),
    ],
)
def test_a_damaged_file_is_refused(folder, damage, message):
    path = folder / "t10k-labels-idx1-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(data.DataError, match=message):
        data.load(folder)


def test_a_missing_file_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        example.main(["--data", str(tmp_path)])
    assert "train-images-idx3-ubyte.gz" in capsys.readouterr().err


def test_the_models_import_without_the_examples_extra():
    code = "import sys; sys.modules.update(mlxtend=None, tqdm=None, matplotlib=None); import examples.mnist.model"
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


class Batches(Model):
    def __init__(self):
        super().__init__()
        self.loop = BatchLoop(Net())

    def forward(self, images):
        return torch.stack([self.loop.net(batch) for batch in images]) if self.plain else self.loop(images)


class Tied(Model, TiedNet):
    def forward(self, x):
        if self.plain:
            self.rolled = False
        return super().forward(x)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("training", [False, True], ids=["classify", "recalibrate"])
def test_batch_loop_matches_the_python_loop(training, target):
    for lowering in compare(Batches().train(training), (torch.randn(3, 4, 1, 28, 28),), target):
        assert str(lowering.record.step).count(FUNCTIONAL) == (2 if training else 0)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_tied_net_matches_the_python_loop(training, target):
    model, grad = Tied(channels=4).train(training), training and target != "export"
    for lowering in compare(model, (torch.randn(4, 1, 28, 28),), target, grad=grad):
        assert str(lowering.record.step).count(FUNCTIONAL) == (1 if training else 0)


def test_recalibration_moves_the_statistics_of_a_copy():
    net, images = Net().eval(), data.fade(torch.randn(3, 4, 1, 28, 28))
    before, expected = copy.deepcopy(net), copy.deepcopy(net).train()
    for batch in images:
        expected(batch)
    assert_same(state(example.recalibrated(net, images)), state(expected))
    assert_same(state(net), state(before))


def test_the_example_runs(folder, capsys):
    targets = [LOWERED] if DEVICE != "cuda" else ["lowered", "cuda"]
    assert example.main(["--data", str(folder), "--targets", *targets]) == 0
    printed = capsys.readouterr().out
    assert printed.count(FUNCTIONAL) == 2
    assert "bn2.running_var" in printed
    # The stock operator takes the body as long as BatchNorm writes nothing.
    assert "eval mode: runs" in printed
    assert "train mode: fails" in printed


@pytest.fixture
def without_stock(monkeypatch):
    """Its attempts take seconds, and have no part in the exit status."""
    monkeypatch.setattr(example, "show_stock", lambda *_: None)


@pytest.mark.usefixtures("without_stock")
def test_a_mismatch_fails_the_example(folder, monkeypatch, capsys):
    class Drifting(Net):
        def forward(self, x):
            if self.training and torch.compiler.is_exporting():
                self.bn2.running_var.add_(0.1)
            return super().forward(x)

    monkeypatch.setattr(example, "Net", Drifting)
    assert example.main(["--data", str(folder), "--targets", "lowered", "export"]) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert failures == ["FAILED. Recalibrating, export: mismatch"]


@pytest.mark.usefixtures("without_stock")
def test_low_accuracy_and_an_absent_target_fail_the_example(folder, monkeypatch, capsys):
    monkeypatch.setattr(example, "STEPS", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert example.main(["--data", str(folder), "--targets", "cuda"]) == 1
    printed = capsys.readouterr().out
    assert "below 95%" in printed
    assert "FAILED. Recalibrating, cuda: absent" in printed
    assert tied.main(["--data", str(folder), "--target", "cuda"]) == 1


def test_tied_training_follows_the_python_loop(folder, capsys):
    torch._dynamo.reset()
    with lowerings() as seen:
        status = tied.main(["--data", str(folder), "--target", "compile" if DEVICE == "cpu" else DEVICE])
    assert status == 0, capsys.readouterr().out
    assert any(lowering.plan is not None for lowering in seen), "no rolled backward ran"


@pytest.mark.skipif(DEVICE != "cpu", reason="the example runs on the CPU")
def test_the_spiking_example_trains_compiled(folder, monkeypatch, capsys):
    monkeypatch.setattr(spiking, "STEPS", 60)
    with compiled_runs() as ran:
        status = spiking.main(["--data", str(folder)])
    shown = capsys.readouterr().out
    assert status == 0 and "times as fast" in shown, shown
    assert len(ran) > 60, "the loop was not compiled"


@pytest.mark.parametrize(
    "change",
    [
        {"losses": torch.tensor([1.0, 0.51])},
        {"losses": torch.tensor([1.0, torch.nan])},
        {"state": torch.tensor([0.0, 0.01])},
        {"accuracy": 0.949},
    ],
)
def test_tied_training_fails_if_it_strays(change):
    reference = tied.Run(torch.tensor([1.0, 0.5]), torch.zeros(2), 0.95)
    assert tied.judge("compile", reference, reference) == 0
    assert tied.judge("compile", reference._replace(**change), reference) == 1
