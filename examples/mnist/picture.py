"""Digits with their predictions, as an image file."""

from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from examples.mnist.data import brightness

COLUMNS = 12


def save(path: Path, labels: Tensor, rows: dict[str, tuple[Tensor, Tensor]]) -> None:
    """`rows` maps a title to images and their logits. A wrong prediction is red, with the label in brackets."""
    figure = Figure(figsize=(COLUMNS * 0.8, len(rows) * 1.45), layout="constrained")
    panels = figure.subfigures(len(rows), squeeze=False).flat
    for panel, (title, (images, logits)) in zip(panels, rows.items()):
        panel.suptitle(title, x=0.005, ha="left")
        for axes, image, guess, label in zip(panel.subplots(1, COLUMNS), images, logits.argmax(-1), labels):
            axes.imshow(brightness(image[0]), cmap="gray", vmin=0, vmax=1)
            axes.set_axis_off()
            text, colour = (f"{guess}", "black") if guess == label else (f"{guess} ({label})", "tab:red")
            axes.set_title(text, color=colour)
    figure.savefig(path, dpi=120)
