"""The Triton kernels' settings. `python -m benchmarks.sweep` times the alternatives."""

from typing import NamedTuple


class Tiles(NamedTuple):
    scan_block: int = 4096
    scan_warps: int = 4
    # With 64 rows and a pipelined loop, a tile that feeds both `tl.dot` and the sum of squares
    # has given results that changed from run to run on an H100.
    project_rows: int = 32
    project_depth: int = 128
    project_warps: int = 4
    project_stages: int = 3
    splits: int = 8
    """Into how many parts the width is cut when there are few tokens."""
    pool_rows: int = 32
    pool_warps: int = 8


TILES = Tiles()
