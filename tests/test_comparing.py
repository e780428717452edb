"""Tables of runs: each model's own results, the right "best", linked runs, and a terminal's width."""

import copy
import csv
import io

import pytest
import torch
from fastai.optimizer import SGD
from helpers import At, Board, bare, board, digits, mlp, throw
from torch import nn

from fastai_tbx import HParams, Report, SyncWriter, diagnose, read_run, read_runs
from fastai_tbx.cli import main

LOWER = "error_rate brier_score brier_score_loss fid_score hamming_loss _rmse _exp_rmspe msle perplexity Loss/train"
LOWER += " eval/wer val_MeanAbsoluteError val/box_loss accuracy/loss"
HIGHER = "accuracy_multi top_k_accuracy f1_score fbeta_score r2_score roc_auc_score cohen_kappa_score dice_multi"
HIGHER += " matthews_corrcoef explained_variance_score jaccard_coeff corpus_bleu spearmanr val_BinaryF1Score val/mIoU"
HIGHER += " metrics/mAP50-95(B) eval/rougeL eval/rouge1 episode/Return rollout/ep_rew_mean"
UNKNOWN = "score z_score grad_accum loss_scale reward_std heatmap previous train/learning_rate"


def rows(capsys, *args):
    capsys.readouterr()
    assert main(["runs", *map(str, args), "--csv"]) == 0
    return {row["run"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}


def write(log_dir, names, hparams=None):
    with SyncWriter(log_dir) as writer:
        writer.add_hparams(hparams or {})
        for step, value in enumerate([2, 1, float("nan"), 4, 3], 1):
            writer.add_scalars("", dict.fromkeys(names, value), step)


def redrawn():
    torch.manual_seed(1)
    return mlp()


@pytest.mark.parametrize("second", [mlp, redrawn, lambda: nn.Linear(64, 10)], ids=["seeded", "redrawn", "smaller"])
def test_a_new_model_in_an_old_folder_has_a_row_of_its_own(second, run, capsys):
    (old := digits()).fit(3, 0.1, cbs=bare(run, hparams={"only_old": 1}))
    (new := digits(second)).fit(1, 1e-5, cbs=bare(run, hparams={"only_new": 2}))
    digits(lambda: new.model).fit(1, 1e-6, cbs=bare(run, HParams()))
    assert capsys.readouterr().out.count("this is a new model") == 1
    earlier, latest = rows(capsys, run.parent).values()
    assert [earlier[key] for key in ("steps", "lr", "epochs", "only_old", "only_new")] == ["12", "0.1", "3", "1", ""]
    assert [latest[key] for key in ("steps", "lr", "epochs", "only_old", "only_new")] == ["8", "1e-05", "2", "", "2"]
    for row, learn in (earlier, old), (latest, new):
        assert float(row["valid_loss (best)"]) == pytest.approx(min(v[1] for v in learn.recorder.values), rel=1e-4)
    assert Board(run).steps("raw_loss") == list(range(1, 21))
    assert "took this folder over at step 13" in Report(run)._repr_html_()


def test_a_checkpoint_in_a_new_learner_is_the_same_model(tmp_path, run):
    learn = digits(path=tmp_path)
    learn.fit(2, 0.01, cbs=bare(run, HParams()))
    learn.save("early")
    learn.fit(2, 0.01, cbs=bare(run, HParams()))
    digits(path=tmp_path).load("early").fit(1, cbs=bare(run, HParams()))
    assert read_run(run).hparams["epochs"] == 5


def other_activation():
    return nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 10))


def with_the_old_head(old):
    model = redrawn()
    model[3] = old.model[3]
    return digits(lambda: model)


def loaded_into_other_layers(old):
    (new := digits(other_activation)).model.load_state_dict(old.model.state_dict())
    return new


def drawn_afresh_in_place(old):
    old.model[0].reset_parameters()
    return old


def nearly_the_same(old):
    new = digits(lambda: copy.deepcopy(old.model))
    new.model[3].weight.data += 1e-3
    return new


def lazy(old):
    return digits(lambda: nn.LazyLinear(10))


def trained_unseen(old):
    old.fit(1)
    return old


NEW = with_the_old_head, loaded_into_other_layers, drawn_afresh_in_place, nearly_the_same, lazy


@pytest.mark.parametrize("second", [*NEW, trained_unseen])
def test_a_model_is_the_old_one_only_on_evidence(second, run, capsys):
    (old := digits()).fit(2, cbs=bare(run))
    second(old).fit(1, cbs=bare(run))
    assert [row["steps"] for row in rows(capsys, run).values()] == (["8", "4"] if second in NEW else ["12"])


@pytest.mark.parametrize("model", [mlp, redrawn])
@pytest.mark.parametrize("first_lr", [1e30, 0.0], ids=["nan", "unmoved"])
def test_a_rerun_has_its_own_row_whatever_became_of_the_weights(first_lr, model, run, capsys):
    digits(opt_func=SGD).fit(2, first_lr, cbs=bare(run, HParams()))
    digits(model).fit(1, 0.1, cbs=bare(run, HParams()))
    assert [float(row["lr"]) for row in rows(capsys, run).values()] == [first_lr, 0.1]


def test_the_checkpoint_of_a_model_that_trains_only_an_adapter_is_that_model(tmp_path, run, capsys):
    def adapted():
        layers = [nn.Linear(64, 64) for _ in range(20)]
        layers[1:1] = nn.Linear(64, 2), nn.Linear(2, 64)
        model = nn.Sequential(*layers, nn.Linear(64, 10)).requires_grad_(False)
        model[1].requires_grad_(True)
        return model

    (learn := digits(adapted, path=tmp_path)).fit(1, 0.1, cbs=bare(run))
    learn.save("tuned", with_opt=False)
    digits(adapted, path=tmp_path).load("tuned", with_opt=False).fit(1, cbs=bare(run))
    assert len(rows(capsys, run)) == 1


def test_a_model_that_was_interrupted_goes_on_as_itself(run, capsys):
    with pytest.raises(KeyboardInterrupt):
        (learn := digits()).fit(2, cbs=[bare(run), At("after_batch", 2, throw(KeyboardInterrupt))])
    learn.fit(1, cbs=bare(run))
    assert len(rows(capsys, run)) == 1


def test_a_new_model_is_not_blamed_for_the_old_ones_nan(run):
    spoil = At("before_batch", 2, lambda learn: learn.model[0].weight.data.fill_(torch.nan))
    digits().fit(1, cbs=[board(run), spoil])
    assert [finding.kind for finding in diagnose(run)] == ["nonfinite"]
    with pytest.raises(KeyboardInterrupt):
        digits().fit(1, cbs=[board(run), At("before_train", None, throw(KeyboardInterrupt))])
    assert "Not checked" in Report(run)._repr_html_()
    digits().fit(1, cbs=board(run))
    assert diagnose(run) == []


def test_best_goes_by_the_name_or_as_given(run, capsys):
    expected = {name: best for names, best in ((LOWER, "1"), (HIGHER, "4"), (UNKNOWN, None)) for name in names.split()}
    write(run, expected)
    row = rows(capsys, run)["."]
    assert {name: row.get(f"{name} (best)") for name in expected} == expected
    row = rows(capsys, run, "--best", "score=max", "--best", "dice_multi=min")["."]
    assert (row["score (best)"], row["dice_multi (best)"]) == ("4", "1")


def test_links_are_followed_but_not_round_a_loop_and_a_bad_run_is_a_warning(tmp_path):
    root = tmp_path / "runs"
    write(root / "real", ["loss"])
    write(tmp_path / "elsewhere/deep", ["loss"])
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "real/loop").symlink_to(root)
    (root / "broken").mkdir()
    (root / "broken/events.out.tfevents.1").symlink_to(root / "gone")
    with pytest.warns(UserWarning, match="'broken' is left out"):
        assert list(read_runs(root)) == ["linked/deep", "real"]
    with pytest.raises(FileNotFoundError):
        read_runs(root / "broken")


@pytest.mark.parametrize("width", [60, 120])
def test_the_table_fits_the_terminal_and_drops_no_column(width, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    for end in "AB":
        write(tmp_path / f"{'long' * 30}{end}", HIGHER.split(), {"config": "x=1, " * 200, "k" * 200: 1})
    main(["runs", str(tmp_path)])
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= width
    assert out.count("(best)") == len(HIGHER.split()) and "longA" in out and "longB" in out
    assert all(len(row["config"]) == 1000 for row in rows(capsys, tmp_path).values())
