"""Resizing, one axis after the other.

An input row is resampled across into a *line* of scratch, and output rows are made from one or two
lines. A line serves for as long as output rows read it, so upsampling is little more than the
vertical pass, which is dense whatever the channels. Rows are cut into blocks whose lines fit in L1.

A line is made in *runs*. A run is one pixel, with its channels in the lanes. Or, for narrow pixels,
it is as many elements as one permutation can pick from a vector-sized *window* of the input row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opslib._core.arrays import Array, ceil_div
from opslib._core.tensor_info import FLOAT32, INT64, UINT8, UINT32, DType
from opslib._lowering.ir.tasks.resampling import Resampling, Taps
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Target,
    Vec,
    VectorFormula,
    cases,
    loop,
    minimum,
    when,
)
from opslib.cpu._codegen.memory import finish_streaming
from opslib.cpu._codegen.permutes import permute, permuted_lanes
from opslib.cpu._plan import CpuPlan, Scratch, Units, kernel_for
from ..common.coordinates import rows_of
from .repeating import plan_repeating, suits_repeating


class _Runs(NamedTuple):
    """A run makes ``length`` outputs from ``window`` elements of each tap, ``lanes`` at once."""

    length: int
    window: int
    lanes: int
    # Where each tap starts in the input row, indexed by run and tap.
    starts: Array
    # The permutation of each window, indexed by run, tap and lane. None if a run is a pixel.
    picks: Array | None
    # The second tap's weight, indexed by run, and also by lane unless a run is a pixel.
    weights: Array


@kernel_for(Resampling)
def plan_resampling(plan: CpuPlan, task: Resampling) -> None:
    if suits_repeating(task, plan.target):
        plan_repeating(plan, task)
        return
    src, dst, target = task.src, task.dst, plan.target
    images, height, width, channels = src.shape
    _, outputs_down, outputs_across, _ = dst.shape
    if task.mixing is None:
        # A copy only cares about the size of a pixel.
        pixel_bytes = channels * src.dtype.itemsize
        word = UINT8 if pixel_bytes % 4 else UINT32
        src, dst = src.viewed((0,), word), dst.viewed((0,), word)
        channels = pixel_bytes // word.itemsize
    held = FLOAT32 if task.mixing else src.dtype
    src_row, dst_row = width * channels, outputs_across * channels
    runs = _window_runs(task.columns, channels, src_row, held, target)
    runs = runs or _pixel_runs(task.columns, channels, held, target)

    count, taps = runs.starts.shape
    # The vertical pass writes two registers at once, or one of bytes made from four of floats.
    most = max(2 * target.vector_bytes // held.itemsize, target.vector_bytes // dst.dtype.itemsize)
    # However small the cache, a block must fill that write. The last window's run may be short.
    fewest_runs = ceil_div(most, runs.length) + (runs.picks is not None)
    blocks = min(
        max(1, count // fewest_runs),
        ceil_div(2 * dst_row * held.itemsize, plan.machine.l1_bytes // 2),
    )
    if not task.mixing and runs.picks is None:
        blocks = 1  # Whole pixels are copied straight to the output.
    line = ceil_div(count, blocks) * runs.length + runs.lanes
    across = min(height, taps * outputs_down) * count * ceil_div(runs.window, runs.lanes)
    down = outputs_down * (dst_row * held.itemsize / target.vector_bytes + 5)
    nbytes = task.src.info.nbytes + task.dst.info.nbytes
    plan.step(
        "bilinear resampling" if task.mixing else "nearest resampling",
        resample,
        src=src,
        dst=Written(dst),
        mixing=task.mixing or (None,) * 3,
        rows=task.rows,
        rows_ahead=_rows_ahead(task.rows) if plan.machine.level_of(nbytes) != "l2" else None,
        runs=(runs.starts, runs.picks, runs.weights),
        lines=Scratch(2 * line, held),
        height=height,
        src_row=src_row,
        outputs_down=outputs_down,
        dst_row=dst_row,
        run_count=count,
        run_length=runs.length,
        blocks=blocks,
        line_length=line,
        units=Units(images * blocks * outputs_down, images * taps * (down + 2 * across)),
        taps=taps,
        window=runs.window,
        lanes=runs.lanes,
        output_lanes=min(most, _power_of_two_in(dst_row)),
        fetches_output=plan.machine.prefetches_output(nbytes),
        streams=plan.machine.streaming(nbytes) == 1 and dst_row * dst.dtype.itemsize >= 1024,
    )


def _rows_ahead(rows: Taps) -> Array:
    """For each tap, how far it is to the next input row that is read."""
    read = np.unique(rows.cells)
    following = read[np.searchsorted(read, rows.cells, "right").clip(max=len(read) - 1)]
    return np.asarray(following - rows.cells, INT64)


def _power_of_two_in(size: int) -> int:
    return 1 << size.bit_length() - 1


def _pixel_runs(columns: Taps, channels: int, held: DType, target: Target) -> _Runs:
    """Whole vectors, which may overlap, cover a pixel. Only RGB takes a partial one."""
    register = target.vector_bytes // held.itemsize
    most = register if channels % (2 * register) else 2 * register
    lanes = 4 if channels == 3 else min(_power_of_two_in(channels), most)
    starts = columns.cells.astype(np.int64) * channels
    return _Runs(channels, channels, lanes, starts, None, columns.weights)


def _window_runs(
    columns: Taps, channels: int, src_row: int, held: DType, target: Target
) -> _Runs | None:
    """The longest runs that fit in windows, if they are clearly longer than a pixel."""
    lanes = permuted_lanes(target, held)
    if not (lengths := range(lanes, 3 * channels // 2, -1)):
        return None
    elements = columns.cells[:, None] * channels + np.arange(channels, dtype=np.int32)[:, None]
    elements = elements.reshape(-1, columns.cells.shape[1])
    for length in lengths:
        edges = np.arange(0, len(elements), length)
        lowest, highest = (fold.reduceat(elements, edges) for fold in (np.minimum, np.maximum))
        if (highest - lowest < lanes).all():
            break
    else:
        return None

    window = min(lanes, src_row)
    starts = lowest.clip(max=src_row - window).astype(np.int64)
    # Spare lanes repeat their run's last element.
    outputs = (edges[:, None] + np.arange(lanes).clip(max=length - 1)).clip(max=len(elements) - 1)
    picks = elements[outputs].transpose(0, 2, 1) - starts[..., None]
    weights = columns.weights[outputs // channels]
    return _Runs(length, window, lanes, starts, picks.astype(f"u{held.itemsize}"), weights)


@dataclass
class _Across:
    """Emits the horizontal pass."""

    starts: Ptr
    picks: Ptr | None
    weights: Ptr
    load: VectorFormula | None
    blend: VectorFormula | None
    run_length: Scalar
    taps: int
    window: int
    lanes: int
    fetches_output: bool

    def __call__(
        self, row: Ptr, line: Ptr, block: Span, ahead: Scalar | None, *, streaming: bool = False
    ) -> None:
        """Resamples a row into ``line``. Spare lanes overrun into what is written next.

        For wide pixels, the input that is ``ahead`` elements further on is fetched meanwhile.
        """
        with loop(block) as run:
            starts = self.starts + run * self.taps
            sources = [row + starts[tap] for tap in range(self.taps)]
            out = line + (run - block.begin) * self.run_length
            if self.picks is None:
                self._pixel(sources, self.weights[run], out, ahead, streaming)
            else:
                own = self.picks + run * (self.taps * self.lanes)
                picks = [own.load(Strip.nth(tap, self.lanes)) for tap in range(self.taps)]
                self._windows(sources, picks, self.weights.load(Strip.nth(run, self.lanes)), out)

    def _pixel(
        self, sources: list[Ptr], weight: Scalar, out: Ptr, ahead: Scalar | None, streaming: bool
    ) -> None:
        for strip in _covering(self.window, min(self.window, self.lanes), self.lanes):
            cells = [source.load(strip) for source in sources]
            if ahead is not None:
                _fetch(sources[-1] + ahead, strip)
            if self.load and self.blend:
                mixed = self.blend(*map(self.load, cells), weight)
                out.store(Strip.whole(strip.offset, self.lanes), mixed)
            else:
                if self.fetches_output and not streaming:
                    (out + strip.offset).prefetch_stream(strip.length)
                (out.stream if streaming else out.store)(strip, *cells)

    def _windows(self, sources: list[Ptr], picks: list[Vec], weights: Vec, out: Ptr) -> None:
        windows = [source.load(Strip(0, self.window, self.lanes)) for source in sources]
        if self.load and self.blend:
            result = self.blend(*map(permute, map(self.load, windows), picks), weights)
        else:
            result = permute(*windows, *picks)
        out.store(Strip.whole(0, self.lanes), result)


def resample(
    src: Ptr,
    dst: Ptr,
    mixing: tuple[VectorFormula | None, ...],
    rows: tuple[Ptr, Ptr],
    rows_ahead: Ptr | None,
    runs: tuple[Ptr, Ptr | None, Ptr],
    lines: Ptr,
    height: Scalar,
    src_row: Scalar,
    outputs_down: Scalar,
    dst_row: Scalar,
    run_count: Scalar,
    run_length: Scalar,
    blocks: Scalar,
    line_length: Scalar,
    units: Span,
    *,
    taps: int,
    window: int,
    lanes: int,
    output_lanes: int,
    fetches_output: bool,
    streams: bool,
) -> None:
    """A unit is one output row of one block."""
    (load, blend, finish), (row_cells, row_weights) = mixing, rows
    across = _Across(*runs, load, blend, run_length, taps, window, lanes, fetches_output)
    # Even rows use one line of scratch and odd rows the other, so neighbours are both kept.
    row_in_line = Ptr.on_stack(INT64, 2)

    def line_of(row: Scalar) -> Ptr:
        return lines + (row & 1) * line_length

    def ahead_of(tap: Scalar) -> Scalar | None:
        return rows_ahead[tap] * src_row if rows_ahead else None

    with rows_of(units, outputs_down) as (column, part):
        image, index = column // blocks, column % blocks
        block = Span(index * run_count // blocks, (index + 1) * run_count // blocks)
        first = block.begin * run_length
        length = minimum(block.end * run_length, dst_row) - first
        plane = src + image * height * src_row
        row_in_line[0] = row_in_line[1] = -1

        with loop(part) as y:
            out = dst + ((image * outputs_down + y) * dst_row + first)
            if blend is None and across.picks is None:
                whole = window % lanes == 0 and lanes * out.dtype.itemsize >= 16
                for streaming in _ways_to_store(out.address, streams and whole):
                    source = plane + row_cells[y].to(INT64) * src_row
                    across(source, out, block, None, streaming=streaming)
            else:
                with loop(taps) as tap:
                    row = row_cells[y * taps + tap].to(INT64)
                    with when(row_in_line[row & 1].ne(row)):
                        row_in_line[row & 1] = row
                        across(plane + row * src_row, line_of(row), block, ahead_of(y * taps + tap))
                sources = [line_of(row_cells[y * taps + n].to(INT64)) for n in range(taps)]
                weight = row_weights[y]
                for streaming in _ways_to_store(out.address | length * out.dtype.itemsize, streams):
                    for strip in _covering(length, output_lanes, output_lanes):
                        cells = [line.load(strip) for line in sources]
                        if rows_ahead and not streaming:
                            _fetch(out + dst_row, strip)
                        result = finish(blend(*cells, weight)) if blend and finish else cells[0]
                        (out.stream if streaming else out.store)(strip, result)
    if streams:
        finish_streaming()


def _fetch(row: Ptr, strip: Strip) -> None:
    """Prefetches a strip: a block's part of a row is too short for the hardware to do so."""
    (row + strip.offset).prefetch_stream(strip.length, distance=0, level=2)


def _ways_to_store(address: Scalar, streams: bool) -> Iterator[bool]:
    """Emits the body with and without non-temporal stores, which need an aligned address."""
    return map(bool, cases((address & 15).eq(0).to(INT64), (1, 0)) if streams else (0,))


def _covering(length: Index, count: int, lanes: int) -> Iterator[Strip]:
    """Strips of ``count`` elements, at most ``length``. The last steps back over its neighbour."""
    with loop(0, length - count, count) as offset:
        yield Strip(offset, count, lanes)
    yield Strip(length - count, count, lanes)
