import pytest
from fastai.basics import load_learner
from helpers import At, Board, CpuAmp, assert_untouched_process, board, fingerprint, throw
from zoo import ZOO

from fastai_tbx.all import StepInspector, TrainSetMetrics, diagnose, read_run


def live(folder, *cbs):
    learn = ZOO["vision_cls"](folder, cbs=list(cbs))
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    learn.fine_tune(2)  # to step 12
    interruptions = (
        At("after_epoch", 4, lambda learn: learn.save("epoch0")),
        At("after_loss", 7, throw(KeyboardInterrupt)),
    )
    with pytest.raises(KeyboardInterrupt):
        learn.fit_one_cycle(3, cbs=interruptions)
    learn.load("epoch0").fit_one_cycle(3, start_epoch=1)  # to step 24
    learn.validate()
    learn.export()
    learn.fit(1, cbs=CpuAmp(init_scale=64.0))
    learn.fit_flat_cos(1)  # to step 32
    return learn


@pytest.mark.filterwarnings("ignore:load_learner")
def test_one_learners_whole_life(tmp_path, run):
    expected = fingerprint(live(tmp_path))
    learn = live(tmp_path, board(run, projector=True, hparams={"soak": True}), TrainSetMetrics(), StepInspector())
    assert fingerprint(learn) | {"recorded": None} == expected | {"recorded": None}
    assert_untouched_process()
    seen, epochs = Board(run), list(range(4, 33, 4))
    assert seen.steps("train_loss") == list(range(1, 33)) and seen.steps("fits") == [1, 5, 13, 17, 25, 29]
    for tag in ("valid_loss", "train_set_accuracy", "Sample results", "Worst losses", "confusion_matrix", "pr/one"):
        assert seen.steps(tag) == epochs
    assert [tag for tag in seen.tags if tag[0] != "_" and seen.steps(tag) != sorted(set(seen.steps(tag)))] == []
    assert seen.steps("amp/loss_scale") == [25, 26, 27, 28]
    assert learn.tensor_board.activation_stats.to_frame().step.unique().tolist() == seen.steps("act_mean/0.0.0")
    assert (run / "projector_config.pbtxt").read_text().count("tensor_name") == len(epochs)
    assert read_run(run).hparams["epochs"] == 8 and diagnose(run) == []
    assert load_learner(tmp_path / "export.pkl").predict(0)[0] in learn.dls.vocab
