"""The names that `runs/legacy_encoders.py` imports from here. They are defined in `stacked.py`."""

from flagprompt.predictors.stacked import HeadTerm, rbf_kernel

__all__ = ["HeadTerm", "rbf_kernel"]
