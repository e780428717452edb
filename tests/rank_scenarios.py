"""What each rank does in the distributed tests. `python rank_scenarios.py N FOLDER NAME...` forks N ranks for each."""

import faulthandler
import io
import math
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
import torch._dynamo  # DDP needs it, and importing it before the fork saves seconds each time
import torch.distributed as dist
from fastai.basics import Callback, FetchPredsCallback, OptimWrapper, accuracy
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.distributed import DistributedDL, DistributedTrainer
from helpers import At, Board, CpuAmp, board, digits, fingerprint, free_port, on_gpu, throw
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset
from zoo import ZOO

from fastai_tbx import _sharding
from fastai_tbx.all import (
    ClassificationCharts,
    DistributedTestDL,
    Doctor,
    ItemLosses,
    NonFiniteWatch,
    Probe,
    StepInspector,
    TensorBoardCallback,
    TrainSetMetrics,
    checkup,
    read_run,
)

DEADLINE = 60


def context(learn):
    return learn.distrib_ctx(sync_bn=False, cpu=True)


@contextmanager
def single_process():
    "fastai takes the absence of `WORLD_SIZE` to mean that there is one process."
    size = os.environ.pop("WORLD_SIZE")
    yield
    os.environ["WORLD_SIZE"] = size


def assert_same(actual, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor), rtol=0, atol=0)
    elif expected is not None:
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)


def assert_ranks_agree(learn):
    weights = _sharding.from_all([p.detach() for p in learn.model.parameters()])
    assert_same(weights[0], weights[-1])


def items_for(name, learn, n):
    return learn.dls.train_ds.items.iloc[:n] if name == "tabular" else list(range(n))


def dl_for(name, learn, n):
    options = {"process": False} if name == "tabular" else {"with_labels": True}
    return learn.dls.test_dl(items_for(name, learn, n), **options)


def reporting_callback(rank, folder):
    class Report(Callback):
        order = 20

        def before_fit(self):
            self.learn.add_cb(FetchPredsCallback(dl=dl_for(name, self.learn, 29), with_input=True, with_decoded=True))

    for name in ("vision_cls", "text_cls", "tabular"):
        for reporting in (rank == 0, True):
            learn = ZOO[name](folder)
            with context(learn):
                learn.fit(2, cbs=[Report()] * reporting)
            assert_ranks_agree(learn)
            if reporting:
                fetched = learn.fetch_preds.preds
                with single_process():
                    learn.remove_cb(FetchPredsCallback)
                    assert_same(
                        fetched, learn.get_preds(dl=dl_for(name, learn, 29), with_input=True, with_decoded=True)
                    )
                assert len(fetched[1]) == 29


def local_loaders(rank, folder):
    def use(learn):
        dls, used[:] = learn.dls, [True]
        assert isinstance(dls.valid, DistributedDL)
        assert sum(len(batch[-1]) for batch in dls.valid.new()) == rows
        assert len(dls.one_batch()[0]) == 8
        if name != "plain_torch":
            assert type(dls.valid.new()) is type(dl_for(name, learn, 20)) is type(dls.new_empty().valid) is kind
            assert len(dls.decode(dls.one_batch()) if name == "tabular" else dls.decode_batch(dls.one_batch())) == 8
            dls.show_batch(max_n=1)
        if name in ("vision_cls", "tabular"):  # fastai's own `show_results` fails on text
            learn.show_results(max_n=1)
            plt.close("all")
        if name in ("vision_cls", "text_cls"):
            assert len(learn.get_preds(dl=dls.valid, inner=True)[0]) == 16

    for name in ("vision_cls", "tabular", "text_cls", "language_model", "plain_torch"):
        learn, used = ZOO[name](folder), []
        kind, rows = type(learn.dls.valid), sum(len(batch[-1]) for batch in learn.dls.valid)
        if name == "language_model":
            even_language_model(learn)
        with context(learn):
            learn.fit_one_cycle(2, cbs=[At("after_epoch", None, use)] * (rank == 0))
        assert used or rank
        assert_ranks_agree(learn)


def even_language_model(learn):
    "fastai can shard a language model's loader only if each rank gets whole batches."
    for dl in learn.dls.loaders:
        dl.n_batches = (dl.n_batches - 1) // int(os.environ["WORLD_SIZE"]) * int(os.environ["WORLD_SIZE"])
        dl.n, dl.last_len = dl.n_batches * dl.bs, dl.seq_len


def sharded_predictions(rank, folder):
    options = {"with_input": True, "with_decoded": True, "with_loss": True}
    for name in ("vision_cls", "text_cls", "tabular"):
        learn, rows = ZOO[name](folder), []
        learn.model.register_forward_hook(lambda _, args, out, rows=rows: rows.append(len(args[0])))
        for n in (1, 2, 8, 9, 17, 29):
            with single_process():
                expected = learn.get_preds(dl=dl_for(name, learn, n), **options)
            rows.clear()
            with context(learn):
                assert_same(learn.get_preds(dl=dl_for(name, learn, n), **options), expected)
            assert n <= 8 or sum(_sharding.from_all(sum(rows))) == n > sum(rows)
    for name in ("language_model", "plain_torch"):
        learn = ZOO[name](folder)
        dl = learn.dls.valid if name == "language_model" else DataLoader(learn.dls.train.dataset, 5)
        with single_process():
            expected = learn.get_preds(dl=dl, reorder=False)
        with context(learn):
            assert_same(learn.get_preds(dl=dl, reorder=False), expected)


def predictions_never_hang(rank, folder):
    learn, _sharding.PATIENCE = ZOO["vision_cls"](folder), 1.5
    own = learn.dls.test_dl(list(range(rank, rank + 20)))
    with single_process():
        expected, own_expected = learn.get_preds(), learn.get_preds(dl=own)
    with context(learn):
        if rank == 0:
            with pytest.warns(UserWarning, match="predicts alone"):
                assert_same(learn.get_preds(), expected)
            assert learn.predict(32)[2].allclose(expected[0][0], atol=1e-6)
        dist.barrier()
        assert_same(learn.get_preds(), expected)
        assert_same(learn.get_preds(dl=own), own_expected)
        with pytest.raises((RuntimeError, ZeroDivisionError), match="on purpose"):
            learn.get_preds(
                cbs=[Callback(after_pred=throw(ZeroDivisionError("on purpose")))]
                * (rank == int(os.environ["WORLD_SIZE"]) - 1)
            )


def after_the_context(rank, folder):
    for failing in (False, True):
        learn = ZOO["vision_cls"](folder)
        model, loaders = learn.model, list(learn.dls.loaders)
        try:
            with context(learn):
                learn.add_cb(DistributedTestDL())
                learn.fit(1, cbs=[At("after_batch", 1, throw(ValueError("stop")))] * failing)
        except ValueError:
            assert failing
        assert learn.model is model and learn.dls.loaders == loaders and "_with_events" not in vars(learn)
        if rank == 1:
            with single_process():
                expected, label = learn.get_preds(), learn.predict(0)[0]
            assert_same(learn.get_preds(), expected)
            assert learn.predict(0)[0] == label


def unsafe_calls(rank, folder):
    def attempt(learn):
        for call in (lambda: learn.predict(0), learn.validate, learn.get_preds, learn.tta, learn.summary):
            with pytest.raises(RuntimeError, match="FetchPredsCallback"):
                call()

    learn = ZOO["vision_cls"](folder)
    with context(learn):
        learn.fit_one_cycle(2, cbs=[At("after_batch", 1, attempt)] * (rank == 0))
    assert_ranks_agree(learn)


def padding_in_metrics(rank, folder):
    "fastai's metrics count the padding in a fit. `validate` and our charts do not."
    learn, charts = (
        digits(n=43, n_valid=11, metrics=lambda pred, y: (y == 0).float().mean()),
        ClassificationCharts(strict=True),
    )
    with context(learn):
        learn.fit(1, cbs=charts)
        assert learn.recorder.values[0][2] == pytest.approx(3 / 12)
        assert learn.validate()[1] == pytest.approx(2 / 11)
    if rank == 0:
        preds, targets = learn.get_preds()
        assert charts.confusion.sum() == 11 and charts.confusion.trace() / 11 == pytest.approx(accuracy(preds, targets))


def one_run_and_the_same_weights(rank, folder):
    size = int(os.environ["WORLD_SIZE"])
    # fastai's own GAN callbacks cannot see through DDP.
    names = [name for name in ZOO if name != "gan"] if size == 2 else ["vision_cls"]
    for name, half in [*((name, False) for name in names), ("segmentation", True)]:
        results, run = [], folder / f"{name}{half}"
        for cbs in ([], [board(run, projector=True), StepInspector()]):
            learn = ZOO[name](folder)
            if name == "language_model":
                even_language_model(learn)
            with context(learn):
                learn.fit(2, cbs=cbs + [CpuAmp(init_scale=4.0)] * half)
            results.append(fingerprint(learn))
        assert results[0] == results[1], name
        dist.barrier()
        seen = Board(run)
        assert len(list(run.glob("*tfevents*.tbx*"))) == 1 and len(seen.steps("Sample results")) == 2
        assert seen.steps("grad_norm/total")[-1] == seen.steps("raw_loss")[-1] == learn.train_iter
        assert seen.under("weight_norm/") == [name for name, _ in learn.model.named_parameters()]
        assert not any("Distributed" in node for node in seen.graph())


def a_probe_fails_on_rank_0(rank, folder):
    def broken_metric(pred, y):
        return 1 / 0 if len(y) == 3 else pred.mean()

    class Broken(Probe):
        after_batch = throw(ValueError())

    learn = digits(n=80, metrics=broken_metric)
    with warnings.catch_warnings(record=True, action="always") as caught, context(learn):
        learn.fit(2, cbs=[TensorBoardCallback(folder / "run"), Broken(), TrainSetMetrics(3)])
    assert sum("failed at step" in str(w.message) for w in caught) == (0 if rank else 2)
    assert math.isnan(learn.recorder.values[-1][-1])
    assert_ranks_agree(learn)


def a_monitor_on_the_train_set(rank, folder):
    learn = digits(n=80)
    with context(learn):
        learn.fit(5, 0.0, cbs=[TrainSetMetrics(strict=True), EarlyStoppingCallback("train_set_loss")])
    rows = _sharding.from_all([list(row) for row in learn.recorder.values])
    assert rows[0] == rows[-1] and len(rows[0]) == 2


def a_nan_on_another_rank(rank, folder):
    class Fault(nn.Module):
        def forward(self, x):
            return faults[phase](x) if rank == 1 and learn.train_iter == 1 else x

    faults = {"forward": lambda x: (x - 9).log(), "backward": lambda x: x + (x * 0).sqrt()}
    for phase, half in [("forward", False), ("backward", False), ("forward", True)]:
        learn, watch = digits(lambda: nn.Sequential(nn.Linear(64, 10), Fault()), n=112), NonFiniteWatch(stop=True)
        run = folder / f"{phase}{half}"
        with context(learn), warnings.catch_warnings(action="ignore"):
            learn.fit(2, cbs=[board(run), watch] + [CpuAmp(init_scale=4.0)] * half)
        assert (watch.origin.rank, watch.origin.module, watch.origin.phase, learn.train_iter) == (1, "1", phase, 2)
        assert all(p.isfinite().all() for p in learn.model.parameters())
        assert rank or "at step 2 on rank 1" in Board(run).texts("nonfinite")[0]


def data_that_differs_in_one_place(rank, folder):
    "The ranks' one-hot rows have the same sums, and differ in one row of a middle batch."
    learn, x = digits(), torch.eye(64)[:20]
    x[9] = x[9].roll(rank)
    with context(learn):
        preds = learn.get_preds(dl=DataLoader(TensorDataset(x, torch.zeros(20).long()), 4), reorder=False)[0]
    torch.testing.assert_close(preds, learn.model(x).softmax(1))


def accelerates_wrappers(rank, folder):
    "accelerate compiles outside DDP, and autocasts inside `forward`."
    os.environ.update(ACCELERATE_DYNAMO_BACKEND="eager", ACCELERATE_MIXED_PRECISION="bf16")
    learn, tb = digits(), board(folder / "run")
    model = learn.model
    fetch = At("after_epoch", None, lambda learn: learn.get_preds(dl=learn.dls.valid, inner=True))
    with context(learn):
        learn.fit(1, cbs=[tb] + [fetch] * (rank == 0))
    assert learn.model is model
    if rank == 0:
        assert tb.classification_charts.confusion.sum() == 16 and read_run(tb.log_dir).hparams["precision"] == "bf16"


def callbacks_on_one_rank(rank, folder):
    "The trainer alone is added, so a rank without our callbacks does not even know of the fit."
    learn = digits(n=80).add_cb(DistributedTrainer(sync_bn=False, cpu=True))
    learn.fit(1, cbs=[board(folder / "run"), TrainSetMetrics(strict=True)] * (rank == 0))
    assert rank or Board(folder / "run").steps("train_set_loss") == [4]
    learn.fit(1, cbs=[TrainSetMetrics(strict=True)] * (rank == 1))
    assert math.isnan(learn.recorder.values[0][-1]) == (rank == 1)
    learn.fit(1, cbs=TrainSetMetrics(strict=True))
    assert len(set(_sharding.from_all(learn.recorder.values[0][-1]))) == 1
    spoil = At("before_batch", 2, lambda learn: learn.x.fill_(math.nan))
    with warnings.catch_warnings(record=True, action="always") as caught:
        learn.fit(1, cbs=[spoil] + [NonFiniteWatch(stop=True)] * (rank == 0))
    assert learn.train_iter == 4 and any("not every rank" in str(w.message) for w in caught) == (rank == 0)


def on_one_gpu(rank, folder):
    class Report(Callback):
        order = 60

        def before_fit(self):
            self.learn.add_cb(FetchPredsCallback(dl=dl_for(name, self.learn, 11)))

    os.environ["LOCAL_RANK"] = "0"
    torch.use_deterministic_algorithms(True, warn_only=True)
    for name, half in [(name, half) for name in ("vision_cls", "tabular") for half in (False, True)]:
        results, run = [], folder / f"{name}{half}"
        for cbs in ([], [board(run)] + [Report()] * (rank == 0)):
            learn = on_gpu(ZOO[name](folder)).add_cbs([DistributedTrainer(sync_bn=True), DistributedTestDL()])
            if dist.get_world_size() == 1:  # accelerate leaves a lone rank's model bare, on which fastai fails
                learn.distributed_trainer.accelerator.prepare = nn.parallel.DistributedDataParallel
            (learn.to_fp16() if half else learn).fit(2, 1e-3, cbs=cbs)
            results.append(fingerprint(learn)["weights and buffers"])
        assert results[0] == results[1], name
        assert any(isinstance(module, nn.SyncBatchNorm) for module in learn.model.modules())
        assert rank or (
            Board(run).graph() and Board(run).steps("Sample results") and len(learn.fetch_preds.preds[0]) == 11
        )
        learn.remove_cb(FetchPredsCallback)  # inside `get_preds` it would wait for the lock that fastai holds there
        assert len(learn.get_preds()[0]) == 16


def items_and_checks(rank, folder):
    "Every rank's items reach the table, and the checks leave alone a model whose forward is a collective."

    class Talking(nn.Linear):
        def forward(self, x):
            dist.all_reduce(torch.ones(1))
            return super().forward(x).softmax(1)

    learn, cb = digits(lambda: Talking(64, 10), n=43, n_valid=11), board(folder / "run")
    with context(learn):
        learn.fit(3, 0.0, cbs=cb)
    table = cb.item_losses.to_frame()
    labels = [int(learn.dls[split == "valid"].dataset[index][1]) for split, index in zip(table.split, table["index"])]
    assert table.target.tolist() == labels and (table.split == "valid").sum() == 11 and len(table) == 43
    assert rank or (cb.doctor.findings[0].kind == "output_mismatch" and "batch_mixing" in cb.doctor.findings.lacking)


def each_sighting_of_an_item_counts_once(rank, folder):
    "Over two fits, and although the ranks' shares are padded."
    learn, probe, seen, fits = digits(n=46, n_valid=11, bs=4), ItemLosses(strict=True), [], []
    inputs = torch.stack([x for x, _ in learn.dls.train_ds])
    learn.dls.train.drop_last = False

    def note(learn):
        logits, own = learn.pred.detach(), learn.y[:, None]
        margins = logits.scatter(1, own, -math.inf).amax(1) - logits.gather(1, own)[:, 0]
        indices = (learn.x[:, None] == inputs).all(-1).int().argmax(1)
        losses = nn.functional.cross_entropy(logits, learn.y, reduction="none")
        seen.extend((len(fits), learn.epoch, *row) for row in zip(*(t.tolist() for t in (indices, losses, margins))))

    for fit in range(2):
        fits.append(fit)
        with context(learn):
            learn.fit(2, 0.05, cbs=[probe, At("after_loss", None, note)])
        dist.all_gather_object(every := [None] * dist.get_world_size(), seen)
        rows = pd.DataFrame(sum(every, []), columns=["fit", "epoch", "index", "loss", "score"])
        rows = rows.drop_duplicates(["fit", "epoch", "index"]).sort_values(["fit", "epoch"])  # the padding comes last
        expected = rows.groupby("index").agg({"loss": "last", "score": "mean"})
        found = probe.to_frame("train").set_index("index").sort_index()[["loss", "score"]]
        pd.testing.assert_frame_equal(found, expected, atol=1e-4)


def the_doctor_stops_every_rank(rank, folder):
    "One batch after the error, and not at all if a rank lacks `stop=True`."

    def fit(name, stop):
        learn, cb = digits(lambda: nn.Sequential(nn.Linear(64, 10), nn.Softmax(1)), n=112), board(folder / name)
        with context(learn), warnings.catch_warnings(record=True, action="always") as caught:
            learn.fit(2, cbs=[cb, Doctor(stop=stop)])
        return cb.step, [str(warning.message) for warning in caught if "fastai_tbx" in warning.filename]

    assert fit("all", stop=True) == (2, [])
    assert rank or read_run(folder / "all").fits.ending[0].startswith("Doctor stopped the fit at step 2")
    steps, said = fit("one", stop=not rank)
    assert steps == 2 * 96 // 8 // dist.get_world_size() and (rank or "not every rank" in said[0])


def sharded_weights(rank, folder):
    "Under FSDP2 the losses and metrics are logged, and what reads the weights stands down with one note."

    def fit(*cbs):
        learn = digits(opt_func=lambda params, lr: OptimWrapper(opt=torch.optim.SGD(params, lr)))
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(learn.model[0], mesh=mesh), fully_shard(learn.model, mesh=mesh)
        learn.fit(2, 0.1, cbs=cbs)
        return learn

    expected = fit().recorder.values
    with warnings.catch_warnings(record=True, action="always") as caught:
        learn = fit(cb := board(folder / "run", projector=True))
    notes = [str(warning.message) for warning in caught if "fastai_tbx" in warning.filename]
    assert learn.recorder.values == expected and len(notes) == (not rank) and all("sharded" in note for note in notes)
    with warnings.catch_warnings(action="ignore"):
        assert checkup(learn).checked == []
    if not rank:
        seen = Board(folder / "run")
        assert seen.values("accuracy") == [row[-1] for row in expected] and len(seen.steps("raw_loss")) == 8
        assert seen.under("act_std/") and seen.steps("Sample results") == [4, 8] and not seen.under("weight_norm/")
        assert {"output_mismatch", "batch_mixing"} <= set(cb.doctor.findings.lacking)


def the_slow_rank_is_named(rank, folder):
    class Dawdles(Callback):
        def before_batch(self):
            time.sleep(0.5 * (rank == 1 and self.training))

    learn, cb = digits(n=16 + 96), board(folder / "run", trace_model=False, log_preds=False)
    with context(learn):
        learn.fit(1)
        learn.fit(2, cbs=[cb, Dawdles()])
    if not rank:
        assert cb.timing.to_frame().attrs["slow_rank"] == read_run(folder / "run").timing.attrs["slow_rank"] == 1
        [said] = [f for f in (*cb.doctor.findings, *cb.doctor.findings.notes) if f.kind == "slow_part"]
        assert "wait for rank 1" in said.message and "Dawdles" in said.message


def as_rank(scenario, rank, size, port, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    sys.stdout = io.StringIO()
    faulthandler.dump_traceback_later(DEADLINE - 2)  # shows where a rank hangs
    try:
        dist.init_process_group(os.environ.get("TEST_BACKEND", "gloo"))
        scenario(rank, folder)
        dist.barrier()
        (folder / f"rank{rank}.txt").write_text("ok")
    except BaseException:
        (folder / f"rank{rank}.txt").write_text(traceback.format_exc())


def main(size, root, names):
    "Leaves `ok` or a traceback in `root/NAME/rankN.txt`, and nothing for a rank that hangs."
    for name in names:
        (folder := root / name).mkdir(parents=True)
        args = size, free_port(), folder
        ranks = [
            multiprocessing.get_context("fork").Process(target=as_rank, args=(globals()[name], r, *args))
            for r in range(size)
        ]
        deadline = time.monotonic() + DEADLINE
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
