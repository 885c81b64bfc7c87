"""The `vis-inputs` and `vis-predictions` actions. One worker draws examples as images or text, into PNG files."""

from __future__ import annotations

import io
import math
import os
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.experiment import Mode
from hostler._core.experiment.nests import count_rows, map_leaves, take_rows, to_numpy

_MARGIN = 6
_SMALLEST_SIDE = 128
_CHANNELS = (1, 3, 4)
_LINE_LENGTH, _MOST_LINES, _MOST_NUMBERS = 36, 24, 32


def vis_inputs(ctx: ActionContext) -> dict[str, Any]:
    mode = ctx.settings.mode or "train"
    pictures = [draw(ctx.experiment.draw_example(example)) for example in _rows(_batch(ctx, mode))]
    return _publish(ctx, f"inputs-{mode}", pictures)


def vis_predictions(ctx: ActionContext) -> dict[str, Any]:
    mode = ctx.settings.mode or "infer"
    step = ctx.load_trained(mode)
    batch = _batch(ctx, mode)
    # An output without rows, such as an auxiliary loss, belongs to no one example.
    outputs = map_leaves(lambda leaf: leaf if leaf.ndim else None, ctx.engine.predict(batch))
    pairs = zip(_rows(batch), _rows(outputs), strict=False)
    pictures = [draw(ctx.experiment.draw_prediction(*pair)) for pair in pairs]
    return {"step": step, **_publish(ctx, f"predictions-{mode}-step{step}", pictures)}


def _batch(ctx: ActionContext, mode: Mode) -> Any:
    return take_rows(ctx.batches(mode).sample(), slice(ctx.experiment.batch_size))


def _rows(batch: Any) -> list[Any]:
    return [take_rows(batch, row) for row in range(count_rows(batch))]


def _publish(ctx: ActionContext, name: str, pictures: Sequence[Image.Image]) -> dict[str, Any]:
    folder = ctx.folder.pictures / name
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("[0-9][0-9][0-9]*.png"):
        stale.unlink()
    paths = [folder / f"{number:03}.png" for number in range(len(pictures))]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    sheet = ctx.folder.pictures / f"{name}.png"
    contact_sheet(pictures).save(sheet)
    ctx.print_result(f"{len(pictures)} pictures in {folder}, and side by side in {sheet}")
    if ctx.settings.window and _has_display() and (problem := _show(sheet)):
        ctx.print_note(f"No window ({problem}): open the files instead.")
    return {"sheet": str(sheet), "pictures": [str(path) for path in paths]}


def _has_display() -> bool:
    is_macs_own_screen = sys.platform == "darwin" and "SSH_CONNECTION" not in os.environ
    return is_macs_own_screen or bool(os.environ.get("DISPLAY"))


def _show(sheet: Path) -> str | None:
    """Show the picture in a window, and wait until it is closed. If no window opens, return the reason.

    We do not use Pillow's `show`: it starts a viewer, which would be killed when the job ends a moment later.
    """
    try:
        import tkinter
    except ImportError:
        return "this Python lacks tkinter"
    try:
        window = tkinter.Tk()
    except tkinter.TclError as error:
        return str(error)
    window.title(sheet.name)
    image = tkinter.PhotoImage(file=sheet)
    excess = max(image.width() / window.winfo_screenwidth(), image.height() / window.winfo_screenheight())
    image = image.subsample(int(excess) + 1)
    tkinter.Label(window, image=image).pack()

    def wake() -> None:  # Python notices Ctrl-C only while it runs.
        window.after(200, wake)

    wake()
    window.mainloop()
    return None


def draw(item: Any) -> Image.Image:
    """Return one picture with all parts of an item, each below the last."""
    return _grid(list(_panels(item, label="")), columns=1)


def contact_sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    return _grid(pictures, columns=math.ceil(math.sqrt(len(pictures))))


def _panels(item: Any, label: str) -> Iterator[Image.Image]:
    if isinstance(item, Mapping):
        for key, part in item.items():
            yield from _panels(part, f"{label}.{key}" if label else str(key))
    elif isinstance(item, tuple) or (isinstance(item, list) and not all(map(np.isscalar, item))):
        for part in item:
            yield from _panels(part, label)
    elif (image := _as_image(item)) is not None:
        if label:
            yield _write(f"{label}:")
        yield image
    elif item is not None:
        yield _write(f"{label}: {_as_text(item)}" if label else _as_text(item))


def _as_image(item: Any) -> Image.Image | None:
    if isinstance(item, Image.Image):
        return item.convert("RGB")
    if hasattr(item, "savefig"):
        item.savefig(png := io.BytesIO(), format="png")
        return Image.open(png).convert("RGB")
    array = to_numpy(item)
    if array.ndim not in (2, 3) or array.dtype.kind in "OSU" or not array.size:
        return None
    if array.ndim == 3 and array.shape[-1] not in _CHANNELS:
        if array.shape[0] not in _CHANNELS:
            return None
        array = np.moveaxis(array, 0, -1)
    pixels = _as_bytes(array)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB")
    zoom = math.ceil(_SMALLEST_SIDE / max(image.size))
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert pixels to uint8. Bytes and values from 0 to 1 keep their brightness; other ranges are stretched."""
    if array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    low, high = (0.0, 1.0) if values.min() >= 0 and values.max() <= 1 else (values.min(), values.max())
    return np.ascontiguousarray(np.rint(255 * (values - low) / (high - low or 1)), dtype=np.uint8)


def _as_text(item: Any) -> str:
    array = to_numpy(item)
    parts = [_format_value(value) for value in array.ravel()[:_MOST_NUMBERS].tolist()]
    if array.size > _MOST_NUMBERS:
        parts.append(f"... shape {array.shape}")
    if array.ndim == 1 and array.size > 1 and array.dtype.kind == "f":  # Often the scores of classes.
        parts.append(f"(highest at {array.argmax()})")
    return " ".join(parts)


def _format_value(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _write(text: str) -> Image.Image:
    lines = [line for paragraph in text.splitlines() for line in textwrap.wrap(paragraph, _LINE_LENGTH)]
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], "..."]
    wrapped = "\n".join(lines)
    font = ImageFont.load_default(size=13)
    _, _, width, height = ImageDraw.Draw(Image.new("RGB", (1, 1))).textbbox((0, 0), wrapped, font=font)
    image = Image.new("RGB", (math.ceil(width) + 1, math.ceil(height) + 1), "white")
    ImageDraw.Draw(image).text((0, 0), wrapped, font=font, fill="black")
    return image


def _grid(images: Sequence[Image.Image], columns: int) -> Image.Image:
    rows = [images[start : start + columns] for start in range(0, len(images), columns or 1)]
    width = max((image.width for image in images), default=0) + _MARGIN
    heights = [max(image.height for image in row) + _MARGIN for row in rows]
    sheet = Image.new("RGB", (columns * width + _MARGIN, sum(heights) + _MARGIN), "white")
    top = _MARGIN
    for row, height in zip(rows, heights, strict=True):
        for column, image in enumerate(row):
            sheet.paste(image, (_MARGIN + column * width, top))
        top += height
    return sheet
