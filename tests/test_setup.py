"""What a run records of its set-up, how two runs differ, and which of them may be compared."""

import csv
import io
import subprocess
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from fastai.tabular import all as tab
from fastai.vision import all as fv
from helpers import At, bare, board, digits, mlp, throw
from test_report import texts, write
from torch import nn
from torch.utils import data
from zoo import ZOO

from fastai_tbx import HParams, Report, diff_runs, read_run
from fastai_tbx._reading.fingerprint import fingerprint
from fastai_tbx.cli import main


def recorded(log_dir, **hparams):
    return bare(log_dir, HParams(), hparams=hparams, quiet=True)


def differences(a, b):
    return {name: (first, second) for name, first, second in diff_runs(a, b).values}


def page(log_dir, **kwargs):
    return BeautifulSoup(Report(log_dir, **kwargs)._repr_html_(), "html.parser")


def table(fold=0, seed=0, dropout=0.1, smoothing=0.0, columns="abcd"):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(120, 4)), columns=list("abcd"))
    frame["y"], frame["town"] = np.where(frame.a > 0, "yes", "no"), [*range(fold := fold % 3), *"xy" * 60][:120]
    fv.set_seed(seed)
    names = {"cat_names": ["town"], "cont_names": list(columns), "y_names": "y", "valid_idx": range(fold, 120, 3)}
    dls = tab.TabularDataLoaders.from_df(
        frame.astype({"town": str}), procs=[tab.Categorify, tab.Normalize], bs=16, **names
    )
    loss, config = fv.CrossEntropyLossFlat(label_smoothing=smoothing), tab.tabular_config(ps=dropout)
    learn = tab.tabular_learner(dls, [8], {"town": 2}, config, loss_func=loss, metrics=fv.accuracy)
    return learn.remove_cb(fv.ProgressCallback)


def test_seed_fold_dropout_smoothing_and_columns_all_show(tmp_path, capsys):
    table().fit(1, cbs=recorded(tmp_path / "a", fold=0))
    table(1, 7, 0.4, 0.1, "ab").fit(1, cbs=recorded(tmp_path / "b", fold=1))
    expected = {
        "seed": (0, 7),
        "fold": (0, 1),
        "model.layers.0.3.p": (0.1, 0.4),
        "loss_func.label_smoothing": (0, 0.1),
        "column.c": ("continuous", None),
        "column.d": ("continuous", None),
    }
    found = differences(tmp_path / "a", read_run(tmp_path / "b"))
    assert {name: found.get(name) for name in expected} == expected and "lr" not in found
    soup = page(tmp_path)
    assert set(expected) <= set(texts(soup, ".runs th")) and "not comparable" in texts(soup, ".notice")[0]
    assert not soup.select(".leader")
    capsys.readouterr()
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"seed: 0 -> 7", "column.c: continuous -> (none)"} < set(lines) and "not comparable" in lines[-1]


@pytest.mark.parametrize("name", ZOO)
def test_two_runs_of_one_program_do_not_differ(name, tmp_path):
    for run in "ab":
        ZOO[name](tmp_path / "data").fit(1, cbs=recorded(tmp_path / run))
    assert differences(tmp_path / "a", tmp_path / "b") == {} and "data.train" in read_run(tmp_path / "a").setup


class Scaled(nn.Linear):
    def __init__(self, by):
        super().__init__(64, 10)
        self.factor = by


def pictures(degrees):
    learn = ZOO["vision_cls"](".")
    learn.dls.train.after_batch.add(fv.aug_transforms(max_rotate=degrees))
    return learn


def one_cycle(learn, cbs, **kwargs):
    learn.fit_one_cycle(1, cbs=cbs, **kwargs)


def tuned(frozen_epochs, cbs):
    ZOO["vision_cls"](".").fine_tune(1, freeze_epochs=frozen_epochs, cbs=cbs)


def weighted(weight):
    return digits(loss_func=fv.CrossEntropyLossFlat(weight=torch.full((10,), weight)))


class Weighed(nn.Module):
    def __init__(self, rare):
        super().__init__()
        self.weights = torch.tensor([rare] * 10)

    def forward(self, out, y):
        self.latest = out.sum().item()
        return nn.functional.cross_entropy(out, y, self.weights)


def scheduled(schedule, cb):
    digits().fit(1, cbs=[cb, fv.ParamScheduler({"lr": schedule})])


def with_optimizer(make, cb):
    learn = digits()
    learn.opt = make(learn.model.parameters(), 0.01, wd=0.1)
    learn.fit(1, cbs=cb)


def without(layer, cb):
    learn = digits()
    learn.create_opt()
    learn.model[layer].requires_grad_(False)
    learn.fit(1, cbs=cb)


def ranged(high, cb):
    digits(lambda: nn.Sequential(nn.Linear(64, 10), fv.SigmoidRange(0, high))).fit(1, cbs=cb)


CHANGES = {
    "model.1.high": ((1, 5), ranged),
    "frozen": ((0, 3), without),
    "optimizer": ((fv.Adam, fv.Lamb), with_optimizer),
    "optimizer.k": ((2, 6), lambda v, cb: with_optimizer(lambda *a, **k: fv.Lookahead(fv.Adam(*a, **k), v), cb)),
    "schedule.lr_shape": ((fv.SchedCos(0.1, 0.01), fv.SchedPoly(0.1, 0.01, 2)), scheduled),
    "loss_func.weights": ((1.0, 2.0), lambda v, cb: digits(loss_func=Weighed(v)).fit(1, cbs=cb)),
    "lr": ((0.1, 0.2), lambda v, cb: one_cycle(digits(), cb, lr_max=v)),
    "wd": ((0.1, 0.2), lambda v, cb: one_cycle(digits(), cb, wd=v)),
    "schedule.lr_turns_at schedule.mom_turns_at": ((0.25, 0.5), lambda v, cb: one_cycle(digits(), cb, pct_start=v)),
    "schedule.lr": ((25.0, 5.0), lambda v, cb: one_cycle(digits(), cb, div=v)),
    "optimizer.eps": ((1e-5, 1e-8), lambda v, cb: digits(opt_func=partial(fv.Adam, eps=v)).fit(1, cbs=cb)),
    "optimizer wd": ((fv.Adam, fv.SGD), lambda v, cb: digits(opt_func=v).fit(1, cbs=cb)),
    "callback.MixUp.alpha": ((0.2, 0.4), lambda v, cb: digits().fit(1, cbs=[cb, fv.MixUp(v)])),
    "callback.GradientClip": (([], [fv.GradientClip()]), lambda v, cb: digits().fit(1, cbs=[cb, *v])),
    "loss_func.weight": ((1.0, 2.0), lambda v, cb: weighted(v).fit(1, cbs=cb)),
    "model.factor": ((1, 2), lambda v, cb: digits(partial(Scaled, v)).fit(1, cbs=cb)),
    "model.4": (([], [nn.Dropout()]), lambda v, cb: digits(lambda: nn.Sequential(*mlp(), *v)).fit(1, cbs=cb)),
    "transform.Flip.aff_fs.1.max_deg": ((5.0, 30.0), lambda v, cb: pictures(v).fit(1, cbs=cb)),
    "epochs fits.1.epochs": ((1, 2), tuned),
}


@pytest.mark.parametrize("names", CHANGES)
def test_one_change_makes_one_difference(names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values, fit = CHANGES[names]
    for run, value in zip("ab", values):
        fit(value, recorded(run))
    assert list(differences("a", "b")) == names.split()


def test_loaded_weights_and_saved_checkpoints_are_recorded(tmp_path):
    digits(path=tmp_path).fit(2, cbs=[recorded(tmp_path / "a"), fv.SaveModelCallback(every_epoch=True)])
    assert read_run(tmp_path / "a").setup["checkpoints"] == "models/model_0.pth, models/model_1.pth"
    digits(path=tmp_path).fit(1, cbs=recorded(tmp_path / "b"))
    digits(path=tmp_path).load("model_1").fit(1, cbs=recorded(tmp_path / "c"))
    assert list(differences(tmp_path / "b", tmp_path / "c")) == ["start_weights"]


class Notify(fv.Callback):
    def __init__(self, url, api_key, channel, where, action, headers, every, pin_password=12345678, to="SECRET.org"):
        super().__init__()
        fv.store_attr()

    def __repr__(self):
        raise AssertionError("the user's code was called")


def test_the_commit_is_recorded_and_no_secret_address_or_source(tmp_path, monkeypatch):
    def git(*words):
        settings = "-c", "user.name=a", "-c", "user.email=a@example.com"
        return subprocess.check_output(["git", *settings, *words], text=True).strip()

    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("__main__.__file__", raising=False)  # as in a notebook
    monkeypatch.setenv("CHANNEL", "SECRET-1")
    (tmp_path / "train.py").write_text("SECRET = 2")
    for words in ["init"], ["remote", "add", "origin", "https://example.com/SECRET"], ["add", "."], ["commit", "-m."]:
        git(*words)
    notify = Notify("example.com/SECRET", "SECRET4", "SECRET-1", tmp_path, lambda: "SECRET", {"to": "SECRET"}, 5)
    digits().fit(1, cbs=[recorded("runs/a"), notify])
    (tmp_path / "train.py").write_text("SECRET = 3")
    digits().fit(1, cbs=[recorded("runs/b"), notify])
    setup = read_run("runs/a").setup
    assert (setup["git.commit"], setup["callback.Notify.every"]) == (git("rev-parse", "HEAD"), 5)
    assert differences("runs/a", "runs/b") == {"git.clean": (True, False)}
    written = b"".join(file.read_bytes() for file in tmp_path.glob("runs/*/*"))
    assert b"SECRET" not in written and b"12345678" not in written and str(tmp_path).encode() not in written


X, Y = torch.randn(60, 64, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 2


class Own(data.Dataset):
    def __init__(self, rows):
        self.x, self.y = X[rows].numpy(), Y[rows].tolist()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class InATable(Own):
    def __init__(self, rows):
        self.frame = pd.DataFrame(X[rows].numpy()).assign(y=Y[rows].numpy()).sort_values(0, ignore_index=True)

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return self.frame.iloc[index, :64].to_numpy(np.float32), self.frame.y[index]


class InADict(Own):
    def __init__(self, rows):
        self.encodings, self.y = {"ids": X[rows].tolist()}, Y[rows].tolist()

    def __getitem__(self, index):
        return torch.tensor(self.encodings["ids"][index]), self.y[index]


LOADERS = {
    "table": lambda rows: data.DataLoader(InATable(rows), 8),
    "dict": lambda rows: data.DataLoader(InADict(rows), 8),
    "joined": lambda rows: data.DataLoader(data.ConcatDataset([Own(rows), Own([0, 1])]), 8),
    "batches": lambda rows: data.DataLoader(data.TensorDataset(X, Y), batch_sampler=[rows[:10], rows[10:]]),
    "tensors": lambda rows: data.DataLoader(data.TensorDataset(X[rows], Y[rows]), 8),
    "subset": lambda rows: data.DataLoader(data.Subset(data.TensorDataset(X, Y), rows), 8),
    "sampler": lambda rows: data.DataLoader(data.TensorDataset(X, Y), 8, sampler=data.SubsetRandomSampler(rows)),
    "own": lambda rows: data.DataLoader(Own(rows), 8),
    "datasets": lambda rows: fv.TfmdDL(fv.Datasets(rows, [lambda i: X[i], lambda i: Y[i]]), 8),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_splits_of_one_size_and_one_order_of_labels_are_told_apart(kind, tmp_path):
    for run, valid in {"a": range(20), "again": range(19, -1, -1), "b": range(20, 40)}.items():
        dls = fv.DataLoaders(LOADERS[kind](list(range(40, 60))), LOADERS[kind](list(valid)))
        fv.set_seed(0)
        fv.Learner(dls, mlp(), fv.CrossEntropyLossFlat()).fit(1, cbs=recorded(tmp_path / run))
    assert differences(tmp_path / "a", tmp_path / "again") == {}
    assert list(differences(tmp_path / "a", tmp_path / "b")) == ["data.valid"]


def test_a_list_with_code_of_its_own_is_not_read(run):
    class Counting(list):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    read, rows = [], list(zip(X, Y))
    dls = fv.DataLoaders(data.DataLoader(Counting(rows[:40]), 8), data.DataLoader(Counting(rows[40:]), 8))
    fv.Learner(dls, mlp(), fv.CrossEntropyLossFlat()).fit(1, cbs=board(run))
    assert len(read) == 60


def test_the_same_files_in_another_table_are_the_same_items():
    frame = pd.DataFrame({"kind": ["a", "b"] * 10, "file": [f"{n}.jpg" for n in range(20)]})
    other = frame.sample(frac=1, ignore_index=True).assign(note="x", width=3)
    assert fingerprint(frame, range(20)) == fingerprint(other, range(20)) != fingerprint(frame[:19], range(19))


def test_an_earlier_fit_on_other_items_does_not_give_the_best_score(run):
    learn = digits(n=400)
    learn.fit(3, 0.01, cbs=recorded(run))
    earlier, learn.dls = learn.recorder.values[-1][1], digits(n=400, scale=-1, n_valid=32).dls
    learn.fit(1, 1e-6, cbs=recorded(run))
    assert earlier < (later := learn.recorder.values[-1][1]) and f"best {later:.4g} at" in page(run).text


def test_other_features_on_the_same_rows_still_compare(tmp_path):
    for columns in "ab", "abcd":
        table(columns=columns).fit(1, cbs=recorded(tmp_path / columns))
    assert len(page(tmp_path).select(".leader")) == 2 and not diff_runs(*tmp_path.iterdir()).attrs["notes"]


def test_a_setting_that_another_loggers_run_lacks_is_no_difference(tmp_path):
    digits().fit(1, 0.1, cbs=recorded(tmp_path / "ours"))
    write(tmp_path / "theirs", {"lr": 0.5, "batch_size": 8}, valid_loss=[1])
    assert differences(tmp_path / "ours", tmp_path / "theirs") == {"lr": (0.1, 0.5)}
    assert texts(page(tmp_path), ".runs thead th")[-3:] == ["verdict", "lr", "steps"]


def test_a_run_that_crashed_or_ended_in_nan_is_never_the_best(tmp_path):
    digits(n=256).fit(1, 1e-5, cbs=recorded(tmp_path / "poor"))
    with pytest.raises(ValueError):
        digits(n=256).fit(3, 0.03, cbs=[recorded(tmp_path / "crash"), At("after_batch", 70, throw(ValueError("x")))])
    for name, more in ("nan", []), ("stopped", [fv.TerminateOnNaNCallback()]):
        spoil = At("before_batch", 70, lambda learn: learn.model[0].weight.data.fill_(np.nan))
        digits(n=256).fit(3, 0.03, cbs=[recorded(tmp_path / name), spoil, *more])
    soup = page(tmp_path)
    assert [cell.parent.a.text for cell in soup.select(".leader")] == ["poor", "poor"]
    assert len({float(row.select_one(".score")["data-value"]) for row in soup.select(".failed")}) == 1
    assert float(soup.select_one(".failed .score")["data-value"]) < float(soup.select_one(".leader")["data-value"])


def test_folds_share_a_row_with_their_mean_and_spread(tmp_path, capsys):
    best = {}
    for dropout in 0.1, 0.6:
        for fold in range(3):
            learn = table(fold, seed=fold, dropout=dropout)
            saver = fv.SaveModelCallback(fname=str(tmp_path / f"model{fold}"))
            learn.fit(2, 0.01, cbs=[recorded(tmp_path / f"runs/p{dropout}_fold{fold}", fold=fold), saver])
            best.setdefault(f"p{dropout}_fold*", []).append(min(row[1] for row in learn.recorder.values))
    soup = page(tmp_path / "runs", over="fold")
    shown = {row.a.text: texts(row, ".score")[0] for row in soup.select(".runs tbody tr")}
    assert shown == {name: f"{np.mean(v):.4g} ± {np.std(v, ddof=1):.2g}" for name, v in best.items()}
    assert texts(soup, ".runs thead th")[-3:] == ["runs", "model.layers.0.3.p", "steps"] and not soup.select(".notice")
    capsys.readouterr()
    assert main(["runs", str(tmp_path / "runs"), "--over", "fold", "--csv"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [float(row["valid_loss (best) ±"]) for row in rows] == pytest.approx(
        np.std([*best.values()], 1, ddof=1), 1e-4
    )
    assert main(["report", str(tmp_path / "runs"), "--over", "flod"]) == 2
    assert "'flod'. They differ in: fold" in capsys.readouterr().err


def test_seeds_are_averaged_within_each_fold(tmp_path):
    for fold in 0, 1:
        for seed in 1, 2:
            table(fold, seed).fit(1, cbs=recorded(tmp_path / f"fold{fold}_seed{seed}"))
    soup = page(tmp_path, over="seed")
    assert [link.text for link in soup.select(".runs a")] == ["fold0_seed*", "fold1_seed*"]
    assert "not comparable" in soup.select_one(".notice").text
