"""What a method produces and `predict` uses, and the run folder that stores it."""

from flagprompt.predictors.base import Evaluation, Predictor
from flagprompt.predictors.calibration import calibrate
from flagprompt.predictors.ensemble import Ensemble
from flagprompt.predictors.run_folder import load_run, save_run
from flagprompt.predictors.single import ModelPredictor
from flagprompt.predictors.zero_shot import zero_shot

__all__ = ["Ensemble", "Evaluation", "ModelPredictor", "Predictor", "calibrate", "load_run", "save_run", "zero_shot"]
