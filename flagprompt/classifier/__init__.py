"""ClozeClassifier: every method behind scikit-learn's interface."""

from flagprompt.classifier.estimator import ClozeClassifier

__all__ = ["ClozeClassifier"]
