"""A GPU's views, from stored pixels to normalised crops, in three Triton kernels, and two more where some are blurred.

They compute what `resample.py` and `colour.py` do. A program takes a tile of [CROPS, PIXELS], and reads its crops'
recipes from a table, so the launches are the same whatever was drawn. Colours travel as a tuple of red, green and blue.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_dist.config.views import Views
from ucl_dist.data.views import colour
from ucl_dist.data.views import recipes as jitter
from ucl_dist.data.views.pixels import Images, upload
from ucl_dist.data.views.recipes import Recipes

# Triton's interpreter, which runs these without a GPU, takes its time by the program.
TILE = {"CROPS": 32, "PIXELS": 1024} if triton.knobs.runtime.interpret else {"CROPS": 1, "PIXELS": 512}
# The table's columns. The jitter's operations from CONTRAST_PLACE on wait for the crop's mean gray.
CORNER, STRIDE, HEIGHT, WIDTH, FLIP, CONTRAST_PLACE, JITTER_END, GRAYSCALE, SIGMA, SOLARISE = map(
    tl.constexpr, range(10)
)
ORDER, AMOUNTS, HUE_OFFSETS, SCALES, SHIFTS, COLUMNS = map(tl.constexpr, (10, 14, 18, 21, 24, 27))
CONTRAST, SATURATION, HUE = map(tl.constexpr, (jitter.CONTRAST, jitter.SATURATION, jitter.HUE))
LUMA_RED, LUMA_GREEN, LUMA_BLUE = map(tl.constexpr, colour.LUMA)


def fill(result: Tensor, images: Images, recipes: Recipes, views: Views) -> None:
    """Write all the crops into `result`, [crops, size, size, 3]."""
    count, size = result.shape[:2]
    table = upload(_table(images, recipes, views), result.device)
    widest = max(size, int(recipes.box[:, 3].max()))
    tiles = -(-size * size // TILE["PIXELS"])
    work = torch.promote_types(result.dtype, torch.float32)
    half_done = result.new_empty(count, 3, size, widest, dtype=work)  # filtered along one axis
    planes = result.new_empty(count, 3, size, size, dtype=work)
    grays = result.new_empty(count, tiles, dtype=work)  # each tile's sum

    def launch(kernel: Any, width: int, *arguments: object) -> None:
        programs = -(-count // TILE["CROPS"]) * -(-size * width // TILE["PIXELS"])
        kernel[(programs,)](table, count, width, *arguments, SIZE=size, **TILE)

    bicubic = views.interpolation == "bicubic"
    launch(_resize_down, widest, images.pixels, half_done, bicubic)
    launch(_resize_across, size, half_done, widest, planes, grays, bicubic)
    launch(_colour, size, planes, grays, result, triton.next_power_of_2(tiles))
    if recipes.sigma.any():
        radius = min(views.blur_radius, size - 1)
        launch(_blur_across, size, planes, half_done, radius)
        launch(_blur_down, size, half_done, result, radius)


def _table(images: Images, recipes: Recipes, views: Views) -> np.ndarray:
    """Return [crops, COLUMNS] in fp64, which holds its whole numbers exactly."""
    offset, _, width = images.layout.T
    top, left = recipes.box[:, :2].T
    columns = [
        offset + 3 * (top * width + left),
        3 * width,
        recipes.box[:, 2:],
        recipes.flip,
        (recipes.order == jitter.CONTRAST).argmax(1) * recipes.jitter,
        4 * recipes.jitter,
        recipes.grayscale,
        recipes.sigma,
        recipes.solarise,
        recipes.order,
        recipes.amount,
        colour.hue_offsets(recipes.amount[:, jitter.HUE]),
        colour.normalisation(views).reshape(1, 6).repeat(len(offset), 0),
    ]
    return np.column_stack(columns)


# Without this, Triton would compile again for a count that 16 divides.
kernel = triton.jit(do_not_specialize=["count", "width", "widest"])


@kernel
def _resize_down(
    table,
    count,
    width,
    pixels,
    half_done,
    BICUBIC: tl.constexpr,
    SIZE: tl.constexpr,
    CROPS: tl.constexpr,
    PIXELS: tl.constexpr,
):
    """Give each box its new height."""
    crop, recipe, y, x, inside = _tile(table, count, width, SIZE, CROPS, PIXELS)
    inside = inside & (x < _whole(recipe + WIDTH))
    column = pixels + tl.load(recipe + CORNER).to(tl.int64) + 3 * x
    step = tl.load(recipe + STRIDE).to(tl.int64)
    work = half_done.dtype.element_ty
    red, green, blue = _resized(column, step, 1, y, _whole(recipe + HEIGHT), inside, work, BICUBIC, SIZE)
    area = SIZE * width
    _store(half_done + 3 * crop * area + y * width + x, area, (red / 255, green / 255, blue / 255), inside)


@kernel
def _resize_across(
    table,
    count,
    width,
    half_done,
    widest,
    planes,
    grays,
    BICUBIC: tl.constexpr,
    SIZE: tl.constexpr,
    CROPS: tl.constexpr,
    PIXELS: tl.constexpr,
):
    """Give each box its new width and its flip, jitter it as far as the contrast, and sum its gray."""
    crop, recipe, y, x, inside = _tile(table, count, SIZE, SIZE, CROPS, PIXELS)
    row = half_done + (3 * crop * SIZE + y) * widest
    place = tl.where(_whole(recipe + FLIP) == 1, SIZE - 1 - x, x)
    rgb = _resized(row, 1, SIZE * widest, place, _whole(recipe + WIDTH), inside, planes.dtype.element_ty, BICUBIC, SIZE)
    if BICUBIC:
        rgb = _clamped(rgb[0], 0, 1), _clamped(rgb[1], 0, 1), _clamped(rgb[2], 0, 1)
    rgb = _jittered(rgb, recipe, 0, _whole(recipe + CONTRAST_PLACE), 0)
    _store(planes + (3 * crop * SIZE + y) * SIZE + x, SIZE * SIZE, rgb, inside)
    tiles = tl.cdiv(SIZE * SIZE, PIXELS)
    gray = tl.sum(tl.where(inside, _luma(rgb), 0), axis=1, keep_dims=True)
    tl.store(grays + crop * tiles + tl.program_id(0) % tiles, gray, mask=crop < count)


@kernel
def _colour(
    table,
    count,
    width,
    planes,
    grays,
    result,
    MOST_TILES: tl.constexpr,
    SIZE: tl.constexpr,
    CROPS: tl.constexpr,
    PIXELS: tl.constexpr,
):
    """Do the rest of the jitter, and drop the colour. A crop that will not be blurred is then finished."""
    crop, recipe, y, x, inside = _tile(table, count, SIZE, SIZE, CROPS, PIXELS)
    tiles = tl.cdiv(SIZE * SIZE, PIXELS)
    tile = tl.arange(0, MOST_TILES)[None, :]
    sums = tl.load(grays + crop * tiles + tile, mask=(crop < count) & (tile < tiles), other=0)
    mean = tl.sum(sums, axis=1, keep_dims=True) / (SIZE * SIZE)

    places = planes + (3 * crop * SIZE + y) * SIZE + x
    rgb = _load(places, SIZE * SIZE, inside)
    rgb = _jittered(rgb, recipe, _whole(recipe + CONTRAST_PLACE), _whole(recipe + JITTER_END), mean)
    gray = _luma(rgb)
    rgb = _where(_whole(recipe + GRAYSCALE) == 1, (gray, gray, gray), rgb)
    sigma = tl.load(recipe + SIGMA)
    _store(places, SIZE * SIZE, rgb, inside & (sigma > 0))
    _finish(result + 3 * ((crop * SIZE + y) * SIZE + x), rgb, recipe, inside & (sigma == 0))


@kernel
def _blur_across(
    table, count, width, planes, half_done, radius, SIZE: tl.constexpr, CROPS: tl.constexpr, PIXELS: tl.constexpr
):
    crop, recipe, y, x, inside = _tile(table, count, SIZE, SIZE, CROPS, PIXELS)
    sigma = tl.load(recipe + SIGMA)
    if tl.max(sigma) > 0:
        row = (3 * crop * SIZE + y) * SIZE
        rgb = _blurred(planes + row, 1, x, sigma, radius, inside & (sigma > 0), SIZE)
        _store(half_done + row + x, SIZE * SIZE, rgb, inside & (sigma > 0))


@kernel
def _blur_down(
    table, count, width, half_done, result, radius, SIZE: tl.constexpr, CROPS: tl.constexpr, PIXELS: tl.constexpr
):
    crop, recipe, y, x, inside = _tile(table, count, SIZE, SIZE, CROPS, PIXELS)
    sigma = tl.load(recipe + SIGMA)
    if tl.max(sigma) > 0:
        rgb = _blurred(half_done + 3 * crop * SIZE * SIZE + x, SIZE, y, sigma, radius, inside & (sigma > 0), SIZE)
        _finish(result + 3 * ((crop * SIZE + y) * SIZE + x), rgb, recipe, inside & (sigma > 0))


@triton.jit
def _tile(table, count, width, SIZE: tl.constexpr, CROPS: tl.constexpr, PIXELS: tl.constexpr):
    """Return this program's crops and their rows of the table, its pixels' y and x, and which of those exist."""
    tiles = tl.cdiv(SIZE * width, PIXELS)
    crop = (tl.program_id(0) // tiles * CROPS + tl.arange(0, CROPS)[:, None]).to(tl.int64)
    pixel = tl.program_id(0) % tiles * PIXELS + tl.arange(0, PIXELS)[None, :]
    recipe = table + tl.minimum(crop, count - 1) * COLUMNS
    return crop, recipe, pixel // width, pixel % width, (crop < count) & (pixel < SIZE * width)


@triton.jit
def _resized(
    start, step, channel_step, place, length, inside, work: tl.constexpr, BICUBIC: tl.constexpr, SIZE: tl.constexpr
):
    """Return pixel `place` of a line of `length` pixels, once Pillow's filter has made that SIZE long.

    Positions are whole numbers, in units of 1 / (2 SIZE) of a source pixel, so they lose nothing to rounding.
    """
    unit = 2 * tl.maximum(length, SIZE)  # the filter widens as it shrinks a line
    reach = (2 if BICUBIC else 1) * unit
    centre = (2 * place + 1) * length
    first = tl.maximum(centre - reach + SIZE, 0) // (2 * SIZE)
    total = tl.zeros(inside.shape, work)
    red, green, blue = total, total, total
    for tap in range(tl.max(tl.cdiv(reach, SIZE))):
        source = first + tap
        distance = tl.abs((2 * source + 1) * SIZE - centre).to(work) / unit.to(work)
        if BICUBIC:
            near = (1.5 * distance - 2.5) * distance * distance + 1
            far = -0.5 * (distance - 1) * (distance - 2) * (distance - 2)
            weight = tl.where(distance < 1, near, tl.where(distance < 2, far, 0))
        else:
            weight = tl.maximum(1 - distance, 0)
        weight = tl.where(source < length, weight, 0)
        rgb = _load(start + source * step, channel_step, inside & (weight != 0))
        red += weight * rgb[0].to(work)
        green += weight * rgb[1].to(work)
        blue += weight * rgb[2].to(work)
        total += weight
    total = tl.where(inside, total, 1)
    return red / total, green / total, blue / total


@triton.jit
def _blurred(start, step, place, sigma, radius, inside, SIZE: tl.constexpr):
    """Return pixel `place` of a line under a Gaussian, with reflected edges."""
    work = start.dtype.element_ty
    sigma = tl.where(sigma > 0, sigma, 1).to(work)
    total = tl.zeros(sigma.shape, work)
    red = tl.zeros(inside.shape, work)
    green, blue = red, red
    for offset in range(-radius, radius + 1):
        source = SIZE - 1 - tl.abs(SIZE - 1 - tl.abs(place + offset))
        weight = tl.exp(-(offset * offset) / (2 * sigma * sigma))
        rgb = _load(start + source * step, SIZE * SIZE, inside)
        red += weight * rgb[0]
        green += weight * rgb[1]
        blue += weight * rgb[2]
        total += weight
    return red / total, green / total, blue / total


@triton.jit
def _jittered(rgb, recipe, first, end, mean):
    """Apply the jitter's operations from place `first` up to `end`. Only the contrast takes the `mean` gray."""
    for place in range(4):
        operation = _whole(recipe + ORDER + place)
        applies = (first <= place) & (place < end)
        turns = applies & (operation == HUE)
        blends = applies & (operation != HUE)
        if tl.max(turns.to(tl.int32)) > 0:
            rgb = _where(turns, _hue_turned(rgb, recipe), rgb)
        if tl.max(blends.to(tl.int32)) > 0:
            factor = tl.load(recipe + AMOUNTS + operation).to(rgb[0].dtype)
            other = tl.where(operation == SATURATION, _luma(rgb), 0) + tl.where(operation == CONTRAST, mean, 0)
            rest = (1 - factor) * other
            red = _clamped(factor * rgb[0] + rest, 0, 1)
            green = _clamped(factor * rgb[1] + rest, 0, 1)
            blue = _clamped(factor * rgb[2] + rest, 0, 1)
            rgb = _where(blends, (red, green, blue), rgb)
    return rgb


@triton.jit
def _hue_turned(rgb, recipe):
    """`colour._turn_hue_` explains this."""
    red, green, blue = rgb
    low = tl.minimum(red, tl.minimum(green, blue))
    high = tl.maximum(red, tl.maximum(green, blue))
    way = green + blue - red - low + (high - low)
    way = tl.where(green < blue, -way, way)
    offsets = recipe + HUE_OFFSETS
    return (
        _channel(way, offsets, low, high),
        _channel(way, offsets + 1, low, high),
        _channel(way, offsets + 2, low, high),
    )


@triton.jit
def _channel(way, offset, low, high):
    chroma = high - low
    from_opposite = tl.abs(tl.abs(way + tl.load(offset).to(way.dtype) * chroma) - 3 * chroma)
    return _clamped(from_opposite + low - chroma, low, high)


@triton.jit
def _finish(places, rgb, recipe, inside):
    """Solarise, normalise, and store in channels-last."""
    solarise = _whole(recipe + SOLARISE) == 1
    for channel in tl.static_range(3):
        value = tl.where(solarise, tl.minimum(rgb[channel], 1 - rgb[channel]), rgb[channel])
        scale = tl.load(recipe + SCALES + channel).to(value.dtype)
        shift = tl.load(recipe + SHIFTS + channel).to(value.dtype)
        tl.store(places + channel, (value * scale + shift).to(places.dtype.element_ty), mask=inside)


@triton.jit
def _luma(rgb):
    return LUMA_RED * rgb[0] + LUMA_GREEN * rgb[1] + LUMA_BLUE * rgb[2]


@triton.jit
def _clamped(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _where(chosen, rgb, otherwise):
    return (
        tl.where(chosen, rgb[0], otherwise[0]),
        tl.where(chosen, rgb[1], otherwise[1]),
        tl.where(chosen, rgb[2], otherwise[2]),
    )


@triton.jit
def _whole(entry):
    return tl.load(entry).to(tl.int32)


@triton.jit
def _load(red, channel_step, inside):
    green = red + channel_step
    return (
        tl.load(red, inside, other=0),
        tl.load(green, inside, other=0),
        tl.load(green + channel_step, inside, other=0),
    )


@triton.jit
def _store(red, channel_step, rgb, inside):
    for channel in tl.static_range(3):
        tl.store(red + channel * channel_step, rgb[channel], mask=inside)
