"""The matmul: panels of weights times tiles of tokens.

Each output is one lane's sum over the columns, first to last, so it does not depend on which path,
tile or thread computed it.
"""

from dataclasses import replace

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.experts import GROUP_BYTES, GROUP_FIELDS
from wherry.backends.cpu.kernels.matmul.floats import multiply_floats
from wherry.backends.cpu.kernels.matmul.integers import multiply_integers
from wherry.backends.cpu.kernels.matmul.job import Job
from wherry.backends.cpu.lang import F32, I64, Kernel
from wherry.backends.cpu.panels import FloatPanel, Panel, panel_step


def matmul(isa: Isa, panel: Panel) -> Kernel:
    """An item is a panel."""
    k = Kernel(f"matmul_{panel.format.name}")
    _multiply(_whole_job(isa, k, panel))
    return k


def experts_matmul(isa: Isa, panel: Panel) -> Kernel:
    """An item is a panel of one of the experts in use. All of them are stored as one matrix."""
    k = Kernel(f"experts_{panel.format.name}")
    whole = _whole_job(isa, k, panel)
    groups, expert_scales = k.pointers("groups", "expert_scales")
    (each,) = k.integers("expert_panels")
    row_bytes = whole.blocks * (whole.block_strips * panel.activations.size)
    for index in k.loop(k.first // each, ((k.last - 1) // each + 1).min(groups.load(I64))):
        record = groups + index * GROUP_BYTES + 8
        expert, row, count, tile_row = (record.load(I64, 8 * n) for n in range(GROUP_FIELDS))
        job = replace(
            whole,
            out=whole.out + row * whole.stride,
            weights=whole.weights + expert * each * whole.blocks * panel_step(panel),
            tiles=whole.tiles + tile_row * row_bytes,
            tokens=count,
            bias=whole.bias + whole.bias.is_set().select(expert * each * (panel.rows * 4), 0),
            scale=expert_scales.load(F32, expert * 4),
            first=(k.first - index * each).max(0),
            last=(k.last - index * each).min(each),
        )
        _multiply(job)
    return k


def heads_matmul(isa: Isa, panel: Panel, heads: int) -> Kernel:
    """An item is a panel. Each head's panels take that head's strips of the tiles."""
    k = Kernel(f"heads_{panel.format.name}")
    whole, layout = _whole_job(isa, k, panel), panel.activations
    each, head_bytes = whole.panels // heads, whole.block_strips * layout.tile * layout.size
    for head in k.loop(k.first // each, (k.last - 1) // each + 1):
        first, last = k.first.max(head * each), k.last.min((head + 1) * each)
        tiles = whole.tiles + head * whole.blocks * head_bytes
        _multiply(replace(whole, tiles=tiles, first=first, last=last, heads=heads))
    return k


def _whole_job(isa: Isa, k: Kernel, panel: Panel) -> Job:
    out, weights, tiles, count = k.pointers("out", "weights", "tiles", "count")
    bias, residual, tuning = k.pointers("bias", "residual", "tuning")
    blocks, panels, stride = k.integers("blocks", "panels", "stride")
    return Job(
        *(isa, k, panel, out, weights, tiles, count.load(I64), bias, residual, k.real("scale")),
        *(k.first, k.last, blocks, panels, stride, tuning),
    )


def _multiply(job: Job) -> None:
    if isinstance(job.panel, FloatPanel):
        multiply_floats(job, job.panel)
    else:
        multiply_integers(job, job.panel)
    job.finish()
