"""What a run found, and its views: JSON here, the others in `terminal` and `page`, which import their libraries."""

from untranspose.report.records import Explanation, Figures, Gain, OperatorTime, Remedy, Report, verification_document

__all__ = ["Explanation", "Figures", "Gain", "OperatorTime", "Remedy", "Report", "verification_document"]
