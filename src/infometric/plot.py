"""Charts of a result. The HTML report needs no extra; the others need matplotlib."""

from infometric.report.figures import entries, errors, layers
from infometric.report.page import report

__all__ = ["entries", "errors", "layers", "report"]
