"""A program written against the first release. It must keep running unchanged: `python program1.py FOLDER`."""

import contextlib
import copy
import io
import json
import sys
from pathlib import Path

import torch
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner, accuracy, set_seed
from torch import nn

import fastai_tbx
from fastai_tbx.all import *  # noqa: F403
from fastai_tbx.callback import TensorBoardCallback, default_probes
from fastai_tbx.cli import main
from fastai_tbx.diagnosis import Finding, diagnose
from fastai_tbx.distributed import DistributedTestDL
from fastai_tbx.probe import Probe
from fastai_tbx.probes.activations import ActivationStats
from fastai_tbx.probes.charts import ClassificationCharts
from fastai_tbx.probes.doctor import Doctor
from fastai_tbx.probes.graph import GraphExport, export_graph
from fastai_tbx.probes.hparams import HParams
from fastai_tbx.probes.inspector import StepInspector
from fastai_tbx.probes.nonfinite import NonFiniteWatch
from fastai_tbx.probes.parameters import ParameterStats
from fastai_tbx.probes.predictions import SamplePredictions, tensorboard_log
from fastai_tbx.probes.projector import TensorBoardProjectorCallback, projector_word_embeddings
from fastai_tbx.probes.throughput import Throughput
from fastai_tbx.probes.train_set import TrainSetMetrics
from fastai_tbx.runs import Run, read_run, read_runs
from fastai_tbx.writer import SyncWriter

root = Path(sys.argv[1])


def learner(wrap=lambda model: model):
    set_seed(0)
    x = torch.randn(48, 6)
    rows = list(zip(x, x[:, :3].argmax(1)))
    dls = DataLoaders.from_dsets(rows[16:], rows[:16], bs=8, num_workers=0, device="cpu")
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    return Learner(dls, wrap(model), CrossEntropyLossFlat(), metrics=accuracy)


def steps(run, tag):
    return run.scalars.step[run.scalars.tag == tag].tolist()


def command(*args):
    with contextlib.redirect_stdout(out := io.StringIO()):
        return main([str(arg) for arg in args]), out.getvalue()


class Largest(Probe):
    def after_batch(self):
        if self.sampled:
            self.writer.add_scalar("largest", self.pred.max(), self.step)


class FirstLayer(Probe):
    "The two private names that the first release documents."

    def _watch(self):
        if self.sampled:
            first = next(module for module in self.model.modules() if isinstance(module, nn.Linear))
            return first.register_forward_hook(lambda _, args, out: self._run.log({"first": out.mean().item()}))


class Early(Probe):
    "It has an order of its own, and attributes with everyday names."

    order = -20

    def __init__(self):
        super().__init__(strict=True)
        self.log, self.log_dir, self.record = [], "mine", None

    def after_batch(self):
        if self.training:
            self.log.append(len(self.recorder.losses))


class Extended(TensorBoardCallback):
    def after_batch(self):
        super().after_batch()
        if self.sampled:
            self.writer.add_scalar("extended", 1, self.step)


# Every argument, and every probe.
learn, early = learner(), Early()
probes = [*default_probes(), GraphExport(), SamplePredictions(n_preds=3, strict=True), Largest(every=4), FirstLayer]
tb = Extended(root / "a", True, True, 9, True, "1", every=2, probes=probes, hparams={"k": 1}, strict=True)
stats = ActivationStats(True, ["0", "2"], None, True, True, True, True, False, pad_idx=None, strict=True)
learn.add_cb(tb).fit(2, cbs=[stats, early, TrainSetMetrics(max_items=16), StepInspector(every=4), DistributedTestDL()])
assert learn.extended is tb and (tb.step, tb.log_dir, tb.every, tb.strict) == (8, root / "a", 2, True)
assert isinstance(tb.writer, SyncWriter) and (tb.n_preds, tb.hparams, tb.projector) == (9, {"k": 1}, True)
assert early.log == list(range(8)) and early.log_dir == "mine"
kinds = ParameterStats, NonFiniteWatch, Throughput, ClassificationCharts, HParams, Doctor
assert all(any(isinstance(probe, kind) for probe in tb.probes) for kind in kinds)
assert tb.classification_charts.confusion.sum() == 16 and tb.non_finite_watch.origin is None
assert tb.doctor.findings == [] and set(tb.parameter_stats.to_frame().step) == {1, 3, 5, 7, 8}
assert stats.names == ["0", "2"] and stats.modules == [learn.model[0], learn.model[2]]
assert len(stats.stats) == len(stats.layer_stats(0)[0]) == stats.hist("2").shape[1] == 5 == len(stats.to_frame()) / 2
stats.color_dim(0), stats.plot_layer_stats(0), stats.plot_overview()
copy.deepcopy(learn)

# Reading it back.
run = read_run(root / "a")
assert isinstance(run, Run) and run.hparams["k"] == 1 and run.hparams["epochs"] == 2 and run.log_dir == root / "a"
assert steps(run, "largest") == [1, 5, 8] and steps(run, "first") == steps(run, "extended") == [1, 3, 5, 7, 8]
each_step = "train_loss raw_loss lr_0 mom_0 wd_0".split()
each_epoch = "valid_loss accuracy epoch train_set_loss train_set_accuracy".split()
each_sample = "act_mean/0 act_std/0 act_near_zero/0 act_dead/0 input_mean/0 input_std/0 grad_norm/total".split()
each_sample += "grad_norm/0.weight weight_norm/0.weight update_ratio/0.weight speed/samples_per_s".split()
for tags, expected in (each_step, list(range(1, 9))), (each_epoch, [4, 8]), (each_sample, [1, 3, 5, 7, 8]):
    assert all(steps(run, tag) == expected for tag in tags)
assert {"activations/0", "weights/0.weight", "gradients/0.weight"} <= set(run.histograms.tag)
assert {"fits", "Sample results", "Worst losses"} <= set(run.text.tag)
assert Run(run.log_dir, run.scalars, run.histograms, run.text, run.hparams).hparams == run.hparams

# A watch sees a compiled model too.
compiled = learner(lambda model: torch.compile(model, backend="eager"))
compiled.fit(1, cbs=TensorBoardCallback(root / "compiled", probes=[FirstLayer(every=2)], strict=True))
assert steps(read_run(root / "compiled"), "first") == [1, 3, 4]

# The functions, the writer and the commands.
export_graph(learn, log_dir=root / "graph")
learn.get_preds(cbs=[TensorBoardProjectorCallback(log_dir=root / "points", layer=learn.model[0])])
projector_word_embeddings(layer=nn.Embedding(3, 2), vocab=list("abc"), limit=2, start=1, log_dir=root / "words")
assert (root / "points/00000/default/tensors.tsv").exists() and callable(tensorboard_log)
with SyncWriter(root / "own", "", None, 10, 120, "") as writer:
    writer.add_hparams({"lr": 0.1}, {"score": 1})
    for step in range(1, 41):
        writer.add_scalars("", {"loss": 1.3**step}, step)
[finding] = diagnose(root / "own")
assert finding == Finding("diverging", "loss", finding.step, finding.message, finding.advice)
assert set(read_runs(root)) == {"a", "compiled", "graph", "points", "words", "own"}
status, out = command("doctor", root / "own", "--json")
assert status == 1 and {"findings", "lacked_data"} <= set(json.loads(out)) and command("doctor", root / "a")[0] == 0
assert "valid_loss (best)" in command("runs", root, "--csv")[1] and fastai_tbx.SyncWriter is SyncWriter
print("The program ran.")
