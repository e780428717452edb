"""A program written against the second release. It must keep running unchanged: `python program2.py FOLDER`."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

import torch
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner, accuracy, set_seed
from torch import nn

from fastai_tbx import Doctor, Probe, TensorBoardCallback, checkup, diagnose, read_run
from fastai_tbx.cli import main
from fastai_tbx.probes.item_losses import ItemLosses
from fastai_tbx.report import Report

root = Path(sys.argv[1])
os.environ["FASTAI_TBX_TRITON"] = "1"


def learner(*ending):
    set_seed(0)
    x = torch.randn(112, 6)
    rows = list(zip(x, (x[:, :3] + torch.randn(112, 3) / 2).argmax(1)))
    dls = DataLoaders.from_dsets(rows[16:], rows[:16], bs=8, num_workers=0, device="cpu")
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3), *ending)
    return Learner(dls, model, CrossEntropyLossFlat(), metrics=accuracy)


def steps(run, tag):
    return run.scalars.step[run.scalars.tag == tag].tolist()


def command(*args):
    with contextlib.redirect_stdout(out := io.StringIO()):
        return main([str(arg) for arg in args]), out.getvalue()


class Everything(Probe):
    "It uses each member that the manual gives a probe."

    all_ranks = needs_run = needs_reading = True

    def check(self):
        self.layer, self.heard = self.model.get_submodule("0"), set()

    def watch(self):
        if self.sampled:
            return self.layer.register_forward_hook(lambda _, args, out: self.log({"firing": (out > 0).float().mean()}))

    def after_batch(self):
        fit = self.this_fit
        if self.sampled:
            assert fit.training and len(fit.batch) == 2 and fit.length == 24 and fit.mail.size == 1
            assert (fit.index, fit.epoch, fit.last) == (self.step - 1, self.epoch, self.step == 24)
            self.task = fit.reading.heads[0].task
            self.fetch([self.pred.detach()], lambda pred: self.log({"largest": pred.max(), "outputs": pred}))
            self.log({"remark": "a *word*", "facts/Mine": {"step": self.step}})
            self.this_run.memo["seen"] = self.step

    def after_log(self, values):
        self.heard |= set(values)

    def recorder_columns(self, learn):
        return ["answer"]

    def recorder_values(self):
        return [self.this_run.hparams["k"]]


# A sound fit, with a probe of the user's.
learn, mine = learner(), Everything(every=12, strict=True)
tb = TensorBoardCallback(root / "runs/sound", hparams={"k": 42}, strict=True, quiet=True)
learn.fit(2, 1e-2, cbs=[tb, mine])
run = read_run(tb.log_dir)
assert steps(run, "firing") == steps(run, "largest") == [1, 13, 24] and steps(run, "answer") == [12, 24]
assert mine.task == "classes" and {"raw_loss", "facts/Mine"} <= mine.heard and learn.recorder.values[-1][-1] == 42
assert steps(run, "Overview/1_valid_loss") == [12, 24] and "outputs" in set(run.histograms.tag)
assert tb.doctor.findings == [] and {"batch_mixing", "metric_mismatch"} <= set(tb.doctor.findings.checked)

# The items.
assert isinstance(tb.item_losses, ItemLosses)
frame = tb.item_losses.to_frame()
assert list(frame) == ["split", "index", "item", "target", "prediction", "loss", "score"] and len(frame) == 112
assert len(tb.item_losses.to_frame(split="valid")) == 16 and set(frame.attrs) == {"loss", "score", "left_out"}
assert len(tb.item_losses.show(n=3)) == 3 and run.items.equals(frame)

# A mistake, found before a fit and during one, and then ignored.
early = checkup(learner(nn.Softmax(1)))
assert [finding.kind for finding in early] == ["output_mismatch"] and "overfitting" in early.lacking
learner(nn.Softmax(1)).fit(1, cbs=TensorBoardCallback(root / "runs/sick", strict=True))
assert [finding.message for finding in diagnose(root / "runs/sick")] == [early[0].message]
meant = Doctor(True, ignore=["output_mismatch"])
learner(nn.Softmax(1)).fit(1, cbs=[TensorBoardCallback(root / "runs/meant"), meant])
assert meant.findings == [] and meant.findings.ignored == ["output_mismatch"] and meant.findings.coverage()

# The page and the commands.
assert isinstance(tb.report(), Report) and callable(tb.show)
assert "output_mismatch" in Report(root / "runs/sick").save(root / "sick.html").read_text()
assert "sound" in Report(root / "runs", best={"answer": "max"})._repr_html_()
assert command("report", root / "runs", "-o", root / "all.html", "--best", "answer=max")[0] == 0
status, out = command("doctor", root / "runs/sick", "--json")
assert status == 1 and set(json.loads(out)) == {"findings", "checked", "lacked_data", "ignored"}
assert "answer (best)" in command("runs", root / "runs", "--csv", "--best", "answer=min")[1]
print("The program ran.")
