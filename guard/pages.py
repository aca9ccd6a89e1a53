"""Self-contained HTML reports. All text is escaped, and a page can load or run nothing."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_PAGES = Environment(loader=PackageLoader("guard"), autoescape=True, undefined=StrictUndefined)


@contextmanager
def chart(charts: list[tuple[str, str]], title: str, x: str, y: str) -> Iterator[Axes]:
    """Yields axes to draw on, then adds the title and the picture's address to `charts`."""
    figure = Figure(figsize=(5.2, 3.8), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg")
    charts.append(
        (title, f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}")
    )


def write_page(path: Path, template: str, **values: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_PAGES.get_template(f"{template}.html").render(values), "utf-8", "replace")
