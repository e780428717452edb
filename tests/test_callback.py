import inspect
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from fastai.basics import (
    Callback,
    CancelBatchException,
    CancelEpochException,
    CancelFitException,
    CancelTrainException,
    CancelValidException,
    FetchPredsCallback,
    OptimWrapper,
    accuracy,
)
from fastai.callback import tensorboard as stock
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.metrics import F1Score
from helpers import At, Board, bare, board, digits, throw
from zoo import ZOO

import fastai_tbx
from fastai_tbx.all import ActivationStats, ParameterStats, TensorBoardCallback, read_run

pytestmark = pytest.mark.quick


def test_the_first_six_arguments_are_stocks():
    def first_six(cls):
        return [(p.name, p.default) for p in inspect.signature(cls.__init__).parameters.values()][1:7]

    assert first_six(TensorBoardCallback) == first_six(stock.TensorBoardCallback)


def test_scalars_equal_stocks(tmp_path):
    digits().fit_one_cycle(2, cbs=stock.TensorBoardCallback(tmp_path / "stock", trace_model=False, log_preds=False))
    digits().fit_one_cycle(2, cbs=bare(tmp_path / "ours"))
    theirs, ours = Board(tmp_path / "stock"), Board(tmp_path / "ours")
    copies = "1_valid_loss", "2_accuracy", "3_train_loss"
    assert set(ours.tags) == {*theirs.tags, "raw_loss", "epoch", "fits", *(f"Overview/{tag}" for tag in copies)}
    assert all(ours.values(f"Overview/{tag}") == ours.values(tag[2:]) for tag in copies)
    for tag in theirs.tags:
        assert dict(zip(ours.steps(tag), ours.values(tag))) == dict(zip(theirs.steps(tag), theirs.values(tag)))


def test_raw_loss_and_epoch(run):
    losses = []
    digits().fit(2, cbs=[bare(run), At("after_loss", None, lambda learn: losses.append(learn.loss.item()))])
    seen = Board(run)
    assert seen.values("raw_loss") == losses
    assert (seen.steps("epoch"), seen.values("epoch")) == ([4, 8], [0, 1])


def test_a_step_is_readable_when_after_batch_returns(run):
    seen = []
    digits().fit(1, cbs=[board(run), At("after_batch", None, lambda _: seen.append(Board(run).steps("raw_loss")[-1]))])
    assert seen == [1, 2, 3, 4]


def test_every_callback_comes_after_mixed_precision():
    classes = [getattr(fastai_tbx, name) for name in fastai_tbx.__all__]
    orders = [cls.order for cls in classes if isinstance(cls, type) and issubclass(cls, Callback)]
    assert len(orders) == 17 and min(orders) > MixedPrecision.order


def test_fine_tune_is_one_axis_with_a_note_for_each_fit(learn, run):
    learn.fine_tune(2, cbs=board(run))
    seen = Board(run)
    assert seen.steps("train_loss") == list(range(1, 13))
    assert seen.texts("fits") == [
        "1 epoch of 4 batches; 1 of 2 parameter groups frozen; fp32.",
        "2 epochs of 4 batches; 0 of 2 parameter groups frozen; fp32.",
    ]


def test_twelve_fits_make_one_folder_and_one_axis(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learn = digits(cbs=bare(None))
    for _ in range(12):
        learn.fit(1)
    assert list((tmp_path / "runs").iterdir()) == [learn.tensor_board.log_dir]
    assert Board(learn.tensor_board.log_dir).steps("train_loss") == list(range(1, 49))
    assert learn.tensor_board.step == 48 and bare(None).log_dir != learn.tensor_board.log_dir


def test_a_new_learner_continues_a_run_and_says_so_once(run, capsys):
    digits().fit(1, cbs=stock.TensorBoardCallback(run, trace_model=False, log_preds=False))
    learn = digits(cbs=bare(run))
    learn.fit(1)
    learn.fit(1)
    assert Board(run).steps("raw_loss") == list(range(5, 13))
    assert capsys.readouterr().out.count(f"Continuing the run in {run} from step 4.\n") == 1


def test_start_epoch_replaces_the_interrupted_epoch(run):
    digits().fit(1, cbs=board(run))
    with pytest.raises(KeyboardInterrupt):
        digits().fit(4, cbs=[board(run), At("after_batch", 11, throw(KeyboardInterrupt))])
    learn = digits()
    learn.fit(4, cbs=board(run), start_epoch=1)
    seen = Board(run)
    assert seen.steps("raw_loss") == list(range(1, 21))
    assert seen.values("train_loss")[8:] == [loss.item() for loss in learn.recorder.losses]
    assert (seen.steps("epoch"), seen.values("epoch")) == ([4, 8, 12, 16, 20], [0, 0, 1, 2, 3])
    assert read_run(run).scalars.query("tag == 'valid_loss'").value.tolist() == seen.values("valid_loss")


def test_start_epoch_knows_epochs_that_were_cut_short(run):
    digits().fit(2, cbs=[bare(run), At("after_batch", 2, throw(CancelTrainException))])
    digits().fit(2, cbs=bare(run), start_epoch=1)
    assert Board(run).steps("epoch") == [2, 6]


def test_start_epoch_in_an_empty_folder_skips_ahead(run):
    digits().fit(3, cbs=bare(run), start_epoch=2)
    assert Board(run).steps("raw_loss") == [9, 10, 11, 12]


def use_without_training(learn):
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.validate()
    learn.get_preds()
    learn.predict(0)
    learn.tta(n=1)
    learn.summary()
    learn.show_results(max_n=1)


def test_only_a_fit_writes(learn, run):
    learn.add_cb(board(run, projector=True))
    use_without_training(learn)
    assert not run.exists()
    learn.fit(1)
    learn.save("saved")
    written = {path: path.stat().st_size for path in run.rglob("*")}
    use_without_training(learn.load("saved"))
    assert {path: path.stat().st_size for path in run.rglob("*")} == written
    learn.fit(1)
    assert Board(run).steps("raw_loss") == list(range(1, 9))


@pytest.mark.parametrize("order", [0, 100, None])
def test_inference_by_another_callback_is_not_logged(order, tmp_path):
    digits().fit(2, cbs=board(tmp_path / "plain"))
    validating = At("after_epoch", None, lambda learn: learn.lock.locked() or learn.validate(0), order)
    digits().fit(2, cbs=[board(tmp_path / "busy"), FetchPredsCallback() if order is None else validating])
    plain, busy = Board(tmp_path / "plain"), Board(tmp_path / "busy")
    for tag in ("raw_loss", "valid_loss", "accuracy", "epoch", "Sample results", "confusion_matrix"):
        assert busy.steps(tag) == plain.steps(tag)
    assert (busy.values("valid_loss")[0], busy.values("epoch")) == (plain.values("valid_loss")[0], [0, 1])


def test_no_validation_set_writes_no_metric(tmp_path, run):
    ZOO["no_valid"](tmp_path).fit(1, cbs=bare(run))
    assert not {"valid_loss", "accuracy"} & set(Board(run).tags)


def test_a_gan_logs_both_losses(tmp_path, run):
    learn = ZOO["gan"](tmp_path)
    learn.fit(2, cbs=bare(run))
    seen = Board(run)
    assert (seen.steps("gan/gen_loss"), seen.steps("gan/crit_loss")[:6]) == ([6, 7], [1, 2, 3, 4, 5, 8])
    assert seen.values("gen_loss")[-1] == learn.gan_trainer.gen_losses[-1].item()


def test_a_torch_optimizer(run):
    digits(opt_func=partial(OptimWrapper, opt=torch.optim.AdamW)).fit(1, 0.5, cbs=board(run))
    seen = Board(run)
    assert seen.values("lr_0") == [0.5] * 4 and seen.values("mom_0")[0] == pytest.approx(0.9)
    assert not {"foreach_0", "amsgrad_0"} & set(seen.tags)


@pytest.mark.parametrize("options", [{"train_metrics": True}, {"add_time": False}])
def test_metrics_have_the_names_that_monitor_takes(options, run):
    learn = digits()
    vars(learn.recorder).update(options)
    name = "valid_accuracy" if "train_metrics" in options else "accuracy"
    stopper = EarlyStoppingCallback(name, patience=9)
    learn.fit(3, 0.01, cbs=[bare(run), stopper])
    seen = Board(run)
    assert max(seen.values(name)) == stopper.best
    for column, tag in enumerate(learn.recorder.metric_names[2 : len(learn.recorder.values[0]) + 1], 1):
        assert seen.values(tag) == [row[column] for row in learn.recorder.values]


def test_vector_metrics_and_shared_names(run):
    learn = digits(metrics=[F1Score(average="macro"), F1Score(average="micro"), F1Score(average=None, labels=[0, 1])])
    learn.fit(1, 0.05, cbs=bare(run))
    macro, micro, each = learn.recorder.values[0][2:]
    logged = [Board(run).values(tag)[0] for tag in ("f1_score", "f1_score_2", "f1_score_3/0", "f1_score_3/1")]
    assert macro != micro and logged == pytest.approx([macro, micro, *each])


@pytest.mark.parametrize(
    "event, cancel, raw_steps, valid_steps",
    [
        ("before_batch", CancelBatchException, [1, 3, 4, 5, 6, 7, 8], [4, 8]),
        ("after_loss", CancelBatchException, [1, 2, 3, 4, 5, 6, 7, 8], [4, 8]),
        ("after_batch", CancelTrainException, [1, 2, 3, 4, 5, 6], [2, 6]),
        ("after_batch", CancelEpochException, [1, 2, 3, 4, 5, 6], [6]),
        ("after_batch", CancelFitException, [1, 2], []),
    ],
)
def test_cancelled_parts_keep_the_axis(event, cancel, raw_steps, valid_steps, run):
    learn = digits()
    learn.fit(2, cbs=[board(run), At(event, 2, throw(cancel), order=0)])
    seen = Board(run)
    assert seen.steps("raw_loss") == raw_steps
    assert (seen.steps("accuracy") if "accuracy" in seen.tags else []) == valid_steps
    if valid_steps:
        assert seen.values("valid_loss") == [row[-2] for row in learn.recorder.values if len(row) > 1]


def test_cancelled_validation(run):
    digits().fit(2, cbs=[board(run), At("before_validate", 4, throw(CancelValidException), order=0)])
    assert (Board(run).steps("valid_loss"), Board(run).steps("Sample results")) == ([8], [4, 8])


def test_a_users_callback_writes_on_the_same_axis(run):
    def log(learn):
        learn.tensor_board.writer.add_scalar("mine", learn.loss, learn.tensor_board.step)

    learn = digits(cbs=[At("after_loss", None, log, order=0), bare(run)])
    learn.fit(1)
    learn.fit(1)
    seen = Board(run)
    assert (seen.steps("mine"), seen.values("mine")) == (seen.steps("raw_loss"), seen.values("raw_loss"))


def test_a_probe_beside_it_replaces_the_default(run):
    learn = digits(cbs=board(run))
    learn.fit(2, cbs=ActivationStats(modules="0", every=2))
    seen = Board(run)
    assert (seen.under("act_mean/"), seen.steps("act_mean/0")) == (["0"], [1, 3, 5, 7, 8])
    assert isinstance(learn.tensor_board.parameter_stats, ParameterStats)


@pytest.mark.parametrize(
    "bad", [{"every": 0}, {"every": 1.5}, {"n_preds": -3}, {"probes": [accuracy]}, {"hparams": [7]}, {"log_dir": 12}]
)
def test_a_bad_argument_is_named(bad):
    [(name, value)] = bad.items()
    with pytest.raises((TypeError, ValueError), match=name) as caught:
        TensorBoardCallback(**bad)
    assert repr(value[0] if name == "probes" else value) in str(caught.value)


def test_an_unusable_folder_raises_before_the_first_batch(tmp_path):
    (tmp_path / "taken").touch()
    learn = digits()
    with pytest.raises(OSError, match="taken"):
        learn.fit(1, cbs=TensorBoardCallback(tmp_path / "taken"))
    assert learn.train_iter == 0


def test_a_folder_deleted_in_mid_fit(run):
    with pytest.warns(UserWarning, match="Cannot write") as caught:
        digits().fit(2, cbs=[board(run), At("after_batch", 3, lambda _: shutil.rmtree(run))])
    assert len(caught) == 1 and Board(run).steps("raw_loss") == [4, 5, 6, 7, 8]


def test_a_remote_run_continues():
    for _ in range(2):
        digits().fit(2, cbs=board("memory://continued", projector=True))
    np.testing.assert_equal(read_run("memory://continued").scalars.query("tag == 'raw_loss'").step, np.arange(1, 17))


def test_a_stray_rank_warns_and_writes(run, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.warns(UserWarning, match="RANK=1"):
        digits().fit(1, cbs=board(run))
    assert Board(run).steps("raw_loss") == [1, 2, 3, 4]
