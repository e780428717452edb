from functools import partial

import pytest
import torch
from fastai.basics import SGD, CancelStepException, OptimWrapper
from fastai.callback.training import GradientAccumulation, GradientClip
from helpers import At, Board, CpuAmp, bare, digits, tensor_learner
from torch import nn
from zoo import ZOO

from fastai_tbx._stats.pool import MAX_CHARTED
from fastai_tbx._stats.together import Snapshot
from fastai_tbx.all import ParameterStats, StepInspector

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("either_way")]


def test_gradients_are_unscaled_accumulated_and_unclipped_under_real_fp16(run):
    learn, amp, true = digits(n=80), CpuAmp(init_scale=2.0**20), {}

    def note(learn):  # between the scaler and the clipping
        true[learn.train_iter + 1] = {name: p.grad.norm().item() for name, p in learn.model.named_parameters()}

    cbs = [amp, GradientAccumulation(16), GradientClip(0.01), At("before_step", None, note, order=10.5)]
    learn.fit(3, cbs=[*cbs, bare(run, ParameterStats(every=3))])
    seen = Board(run)
    skipped = 12 - len(true)
    assert amp.dtypes == {torch.float16} and skipped > 0
    assert seen.values("amp/skipped_steps")[-1] == skipped
    skips_before = [0, *seen.values("amp/skipped_steps")[:-1]]
    assert seen.values("amp/loss_scale") == [2.0 ** (20 - skips) for skips in skips_before]
    due = [1, 4, 7, 10, 13, 16, 19, 22, 24]
    assert seen.steps("grad_norm/total") == sorted({min(step for step in true if step >= d) for d in due})
    for index, step in enumerate(seen.steps("grad_norm/total")):
        total = torch.tensor(list(true[step].values())).norm().item()
        assert seen.values("grad_norm/total")[index] == pytest.approx(total, rel=1e-5) and total > 0.1
        assert {n: seen.values(f"grad_norm/{n}")[index] for n in true[step]} == pytest.approx(true[step], rel=1e-5)
        assert seen.arrays("gradients/0.weight")[index][-1, 1] <= true[step]["0.weight"]


def test_the_update_ratio_is_the_optimizers_real_change():
    learn, stats, weights = digits(), ParameterStats(every=1), []
    keep = At("before_batch", None, lambda learn: weights.append(learn.model[0].weight.detach().clone()))
    learn.fit(1, 0.01, wd=0.5, cbs=[stats, keep])
    weights.append(learn.model[0].weight.detach())
    frame = stats.to_frame().query("parameter == '0.weight'")
    assert frame.update_ratio.tolist() == pytest.approx(
        [((b - a).norm() / a.norm()).item() for a, b in zip(weights, weights[1:])]
    )
    assert frame.weight_norm.tolist() == pytest.approx([w.norm().item() for w in weights[1:]])


def test_a_large_parameter_is_not_copied_and_its_ratio_is_close():
    learn = digits(lambda: nn.Sequential(nn.Linear(64, 2100), nn.Linear(2100, 2100)), n=24, opt_func=SGD)
    weight, stats = learn.model[1].weight, ParameterStats()
    assert len(Snapshot(dict(learn.model.named_parameters())).before) < weight.numel() / 20
    before = weight.detach().clone()
    learn.fit(1, 0.1, cbs=stats)
    ratio = stats.to_frame().query("parameter == '1.weight'").update_ratio.item()
    assert ratio == pytest.approx(((weight - before).norm() / before.norm()).item(), rel=0.2)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse, self.unused = nn.Embedding(50, 4, sparse=True), nn.Linear(1, 1, bias=False)
        self.frozen = nn.Linear(4, 4, bias=False).requires_grad_(False)

    def forward(self, x):
        return self.frozen(self.sparse(x))


def test_frozen_unused_and_sparse_parameters(run):
    learn = tensor_learner(
        torch.arange(32) % 3, torch.arange(32) % 4, Odd(), opt_func=partial(OptimWrapper, opt=torch.optim.SGD)
    )
    norms = []
    note = At(
        "after_backward", None, lambda learn: norms.append(learn.model.sparse.weight.grad.to_dense().norm().item())
    )
    learn.fit(1, cbs=[note, bare(run, ParameterStats(every=1))])
    seen = Board(run)
    assert (seen.under("grad_norm/"), seen.under("no_grad/")) == (["total", "sparse.weight"], ["unused.weight"])
    assert seen.values("grad_norm/total") == pytest.approx(norms) and len(seen.under("weight_norm/")) == 3
    assert seen.arrays("gradients/sparse.weight")[0][:, 2].sum() == 200


def test_tied_weights_count_once(tmp_path, run):
    learn = ZOO["language_model"](tmp_path)
    learn.fit(1, cbs=bare(run, ParameterStats()))
    assert Board(run).under("weight_norm/") == [name for name, _ in learn.model.named_parameters()]


def test_thousands_of_tensors_do_not_flood_the_board(run):
    learn, totals = digits(lambda: nn.Sequential(*(nn.LayerNorm(64) for _ in range(600))), n=24), []
    note = At(
        "after_backward",
        None,
        lambda learn: totals.append(torch.cat([p.grad for p in learn.model.parameters()]).norm().item()),
    )
    learn.fit(1, cbs=[note, bare(run, ParameterStats())])
    seen = Board(run)
    assert len(seen.under("weights/")) == MAX_CHARTED and seen.values("grad_norm/total") == pytest.approx(
        totals, rel=1e-5
    )


def test_the_inspector_prints_one_aligned_block_for_each_step(capsys):
    learn, norms = digits(), []
    note = At("before_step", None, lambda learn: norms.append(learn.model[0].weight.grad.norm().item()))
    learn.fit(1, cbs=[CpuAmp(init_scale=64.0), note, StepInspector(strict=True)])
    blocks = [block.splitlines()[1:] for block in capsys.readouterr().out.split("step ")[1:]]
    assert len(blocks) == 4
    assert [
        line.split()[0] for line in blocks[0]
    ] == "input target output loss gradients 0.weight 0.bias 3.weight 3.bias".split()
    assert "float32 [8, 64]" in blocks[0][0] and len({line.index("non-finite") for line in blocks[0]}) == 1
    assert blocks[0][5].split()[-3] == f"{norms[0]:.3g}"


def test_a_callback_that_steps_a_closure_optimizer_keeps_its_charts(run):
    learn, weights = digits(lambda: nn.Linear(64, 10)), []
    lbfgs = torch.optim.LBFGS(learn.model.parameters(), 0.1, max_iter=2)

    def closure():
        lbfgs.zero_grad()
        (loss := learn.loss_func(learn.model(*learn.xb), *learn.yb)).backward()
        return loss

    def step(learn):
        weights.append(learn.model.weight.detach().clone())
        lbfgs.step(closure)
        raise CancelStepException

    learn.fit(1, cbs=[At("before_step", None, step, order=0), bare(run, ParameterStats())])
    seen, change = Board(run), (learn.model.weight - weights[-1]).norm() / weights[-1].norm()
    assert seen.steps("grad_norm/total") == seen.steps("weights/weight") == [1, 4]
    assert seen.values("update_ratio/weight")[-1] == pytest.approx(change.item())
