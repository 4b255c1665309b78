"""A training run as one self-contained HTML page."""

from onert_train.report.page import write_report
from onert_train.report.run import Run

__all__ = ["Run", "write_report"]
