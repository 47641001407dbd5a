"""The report: one HTML file with no script and no link to anything outside it."""

from collections import Counter
from html import escape
from importlib.resources import files

from infometric import __version__
from infometric.core.files import PathLike, replacing
from infometric.metric.base import Metric
from infometric.metric.summary import format_percent, headline
from infometric.report.charts import histogram_chart, layer_table
from infometric.report.series import Histogram, layers_of
from infometric.report.verdict import judge

_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
<p class="soft">{headline}</p>
<section class="verdict {grade}"><p><strong>{finding}</strong></p><p>{advice}</p>{notes}</section>
<h2>Information and error per layer</h2>
<p class="soft">A layer's trace is the sum of its diagonal entries.{bars}</p>
<div class="scroll">{layers}</div>
<h2>Distribution of the diagonal's entries</h2>
<p class="soft">{left_out}</p>
{histogram}
<h2>Settings</h2>
<dl>{settings}</dl>
</body>
</html>
"""
_BARS = (
    " Its bar spans two standard errors each way in the worst case, that all its entries err together. The "
    "error is the root-mean-square distance of the layer's diagonal from the true one, relative to its size."
)


def report(info: Metric, path: PathLike, *, title: str | None = None) -> None:
    """Write a result as one HTML file that works offline.

    It has a verdict in plain words, the information and error of each layer, the distribution of the
    diagonal's entries, and the settings.

    Args:
        info: The result.
        path: The file to write.
        title: The page's heading.
    """
    page = _render(info, title).encode(errors="replace")
    with replacing(path) as partial:
        partial.write_bytes(page)


def _render(info: Metric, title: str | None) -> str:
    """The text of the report. All that goes into the template is escaped here or in the charts."""
    layers, histogram = layers_of(info), Histogram.of(info)
    verdict = judge(info, layers)
    return _PAGE.format(
        title=escape(title or "infometric report"),
        style=files(__package__).joinpath("style.css").read_text(encoding="utf-8"),
        headline=escape(headline(info.structure, info.provenance)),
        grade=verdict.grade,
        finding=escape(verdict.finding),
        advice=escape(" ".join(verdict.advice)),
        notes="".join(f"<p>{escape(note)}</p>" for note in info.notes),
        bars=_BARS if info.relative_error else "",
        layers=layer_table(layers),
        left_out=escape(_left_out(histogram, info.layout.size)),
        histogram=histogram_chart(histogram),
        settings="".join(
            f"<dt>{escape(name)}</dt><dd>{escape(str(value))}</dd>" for name, value in _settings(info).items()
        ),
    )


def _left_out(histogram: Histogram, size: int) -> str:
    counts = {"zero": histogram.zeros, "negative": histogram.negatives}
    parts = [f"{n:,} ({format_percent(n / size)}) are {kind}" for kind, n in counts.items() if n]
    if not parts:
        return f"All {size:,} entries are positive."
    return f"Of {size:,} entries, {' and '.join(parts)}. They are not drawn."


def _settings(info: Metric) -> dict[str, object]:
    record = info.provenance
    paths = Counter(record.paths.values()).most_common()
    return {
        **record.settings,
        **({} if record.scale == 1 else {"multiplied by": f"{record.scale:.6g}"}),
        "structure": info.structure,
        "family": record.family,
        "estimator": record.estimator,
        "examples": f"{record.examples:,}",
        "backward passes per example": f"{record.passes:,.4g}",
        "error bars": record.error or "none",
        "seed": record.seed,
        "gradient paths": ", ".join(f"{path} ({count})" for path, count in paths) or "not recorded",
        "report by": f"infometric {__version__}",
    }
