"""Indoor positioning that runs on the tag. docs/library.md describes the calls named here."""

# The imports are lazy, so that `radiofix --help` does not load numpy.
lazy from radiofix_codegen.model.model_types import Model

lazy from .benchmarks.comparison import compare
lazy from .errors import RadiofixError
lazy from .evaluation.accuracy import evaluate
lazy from .io.model_file import load_model, save_model
lazy from .io.readers.datasets import read_scans, read_survey
lazy from .io.readers.options import ReadOptions
lazy from .io.scans import Anchors, Scans
lazy from .provisioning.c_header_file import export_c
lazy from .provisioning.model_bundle import export
lazy from .site.anchor_source import read_anchors
lazy from .tracking.batch_tracking import locate
lazy from .tracking.tracker import Fix, Tracker
lazy from .training.pipeline import train
lazy from .training.regressors import GRNN, MLP, RBFN, TCGRNN
lazy from .training.unsupervised.learn import learn

__all__ = [
    "GRNN",
    "MLP",
    "RBFN",
    "TCGRNN",
    "Anchors",
    "Fix",
    "Model",
    "RadiofixError",
    "ReadOptions",
    "Scans",
    "Tracker",
    "compare",
    "evaluate",
    "export",
    "export_c",
    "learn",
    "load_model",
    "locate",
    "read_anchors",
    "read_scans",
    "read_survey",
    "save_model",
    "train",
]
