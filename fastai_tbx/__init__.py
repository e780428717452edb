"""See inside any fastai fit in TensorBoard, and learn what is wrong with it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .all import *  # noqa: F403

# Names are imported on first use, so that reading a run needs neither torch nor fastai.
_MODULES = {
    "_audit.audit": "Audit audit",
    "_audit.mending": "apply_fixes",
    "callback": "TensorBoardCallback default_probes",
    "check": "Check",
    "_checkup": "checkup",
    "diagnosis": "Finding diagnose",
    "distributed": "DistributedTestDL",
    "probe": "Probe",
    "probes.activations": "ActivationStats",
    "probes.charts": "ClassificationCharts",
    "probes.doctor": "Doctor",
    "probes.graph": "GraphExport export_graph",
    "probes.hparams": "HParams",
    "probes.inspector": "StepInspector",
    "probes.item_losses": "ItemLosses",
    "probes.nonfinite": "NonFiniteWatch",
    "probes.parameters": "ParameterStats",
    "probes.predictions": "SamplePredictions tensorboard_log",
    "probes.projector": "TensorBoardProjectorCallback projector_word_embeddings",
    "probes.throughput": "Throughput",
    "probes.timing": "Timing",
    "probes.train_set": "TrainSetMetrics",
    "report": "Report",
    "runs": "Run diff_runs read_run read_runs",
    "writer": "SyncWriter",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
