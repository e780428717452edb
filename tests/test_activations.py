import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.callback import hook as stock
from helpers import At, Board, CpuAmp, bare, board, digits, tensor_learner
from torch import nn
from zoo import ZOO

from fastai_tbx._stats.pool import MAX_CHARTED
from fastai_tbx.all import ActivationStats

pytestmark = pytest.mark.quick


def fitted(learn, *cbs, epochs=1, **kwargs):
    stats = ActivationStats(strict=True, **kwargs)
    learn.fit(epochs, cbs=[stats, *cbs])
    return stats


def calls_of(module, keep):
    "What `keep` makes of the inputs and output of each training call."
    calls = []
    module.register_forward_hook(lambda m, args, out: calls.append(keep(args, out)) if m.training else None)
    return calls


def assert_row(stats, name, values, step=1):
    layer, _, output = name.partition("/")
    row = stats.to_frame().set_index(["step", "layer", "output"]).loc[step, layer, output or "output"]
    values = values.detach().double().flatten()
    expected = {"mean": values.mean(), "std": values.std(), "min": values.min(), "max": values.max()}
    expected["near_zero"] = (values.abs() <= 0.05).double().mean()
    assert {key: row[key] for key in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, abs=1e-6)


def test_a_cnns_indices_and_moments_are_stocks(learn):
    ours = fitted(learn, theirs := stock.ActivationStats())
    assert ours.modules == theirs.modules and len(ours.stats) == len(theirs.stats) == 4
    for index in range(len(theirs.modules)):
        np.testing.assert_allclose(list(ours.layer_stats(index)[:2]), list(theirs.layer_stats(index)[:2]), atol=1e-5)
    assert ours.stats[2][1]["std"] == pytest.approx(theirs.stats[2][1]["std"])


def test_a_text_classifier_pools_chunks_and_leaves_out_padding(tmp_path):
    learn = ZOO["text_cls"](tmp_path)
    encoder = learn.model[0].module
    encoder.encoder.weight.data[1] = 5  # so that the padding stands out
    tokens, outputs = calls_of(encoder, lambda args, _: args[0]), calls_of(encoder.rnns[0].module, lambda _, out: out)
    chunks = []
    stats = fitted(learn, At("after_batch", 1, lambda _: chunks.extend(zip(tokens, outputs))), with_hist=True)
    real = torch.cat([out[chunk != 1] for chunk, (out, _) in chunks])
    padded = torch.cat([out.flatten(0, 1) for _, (out, _) in chunks])
    assert len(chunks) == 3 and abs(real.std() - padded.std()) > 1e-3 < abs(real.std() - chunks[-1][1][0].std())
    name = "0.module.rnns.0.module"
    assert_row(stats, f"{name}/output", real)
    assert_row(stats, f"{name}/c", torch.cat([c.flatten() for _, (_, (_, c)) in chunks]))
    assert stats.hist(f"{name}/output")[:, 0].expm1().sum() == pytest.approx(real.numel(), rel=1e-4)
    assert stats.names[:4] == ["0.module.encoder_dp", f"{name}/output", f"{name}/h", f"{name}/c"]
    for index, label in enumerate(stats.names):
        stats.plot_layer_stats(index)
        stats.color_dim(label)
        assert label in plt.gca().get_title() and plt.gca().get_xlabel() == "step"
        plt.close("all")
    stats.plot_overview()
    assert [label.get_text() for label in plt.gcf().axes[0].get_yticklabels()] == stats.names
    plt.close("all")


@pytest.mark.parametrize(
    "name, outputs",
    [("gru", "output h"), ("bilstm", "output h c"), ("packed_lstm", "output h c"), ("attention", "output weights")],
)
def test_each_output_is_an_entry_without_padding(name, outputs, tmp_path):
    learn = ZOO[name](tmp_path)
    tokens, calls = calls_of(learn.model, lambda args, _: args[0]), calls_of(learn.model.core, lambda _, out: out[0])
    stats = fitted(learn, pad_idx=None if name == "packed_lstm" else 0)
    assert stats.names == ["emb", *(f"core/{output}" for output in outputs.split()), "head"]
    assert_row(stats, "core/output", calls[0].data if name == "packed_lstm" else calls[0][tokens[0] != 0])


class TimeFirst(nn.Module):
    "A transformer and a cell in a loop, with as many steps as rows, and a dict for an output."

    def __init__(self):
        super().__init__()
        self.emb, self.layer = nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8)
        self.cell = nn.LSTMCell(4, 2)

    def forward(self, tokens):
        state = None
        for x in self.layer(self.emb(tokens).transpose(0, 1)):
            state = self.cell(x, state)
        return {"logits": state[0], "ids": tokens, "mask": tokens == 0, "extra": state[1]}


def test_time_first_layers_cells_and_dicts():
    torch.manual_seed(0)
    x = torch.randint(1, 5, (32, 8)) * (torch.arange(8) < torch.randint(2, 8, (32, 1)))
    learn = tensor_learner(
        x, torch.arange(32) % 2, TimeFirst(), loss_func=lambda p, y: nn.functional.cross_entropy(p["logits"], y)
    )
    tokens, inner = (
        calls_of(learn.model, lambda args, _: args[0]),
        calls_of(learn.model.layer.linear1, lambda _, out: out),
    )
    cells = calls_of(learn.model.cell, lambda _, out: out[1])
    stats = fitted(learn, modules=["layer.linear1", nn.LSTMCell, learn.model], pad_idx=0)
    assert stats.names == ["layer.linear1", "cell/h", "cell/c", "model/logits", "model/extra"]
    assert_row(stats, "layer.linear1", inner[0][tokens[0].T != 0])
    assert_row(stats, "cell/c", torch.cat(cells[:8]))


def test_dead_channels_saturation_and_an_in_place_relu(run):
    def model():
        layers = (
            nn.Unflatten(1, (1, 8, 8)),
            nn.Conv2d(1, 4, 3),
            nn.ReLU(True),
            nn.Flatten(),
            nn.Linear(144, 10),
            nn.Tanh(),
        )
        with torch.no_grad():
            layers[1].bias[:] = torch.tensor([-99, 1, 1, 1])
            layers[4].bias[:3] = -99
        return nn.Sequential(*layers)

    digits(model).fit(1, 1e-6, cbs=board(run))
    seen = Board(run)
    assert (seen.values("act_dead/2"), seen.values("act_dead/1")) == ([0.25, 0.25], [0, 0])
    assert seen.values("act_mean/1")[0] < -20 and seen.values("act_saturated/5")[0] == pytest.approx(0.3)
    assert seen.under("act_saturated/") == ["5"] and seen.arrays("activations/1")[0][:, 2].sum() == 8 * 144


def test_half_precision_rnn_states(tmp_path, no_mkldnn):
    learn = ZOO["bilstm"](tmp_path)
    calls = calls_of(learn.model.core, lambda _, out: out[0])
    learn.model.bfloat16()
    stats = fitted(learn, At("after_pred", None, lambda learn: setattr(learn, "pred", learn.pred.float())))
    assert calls[0].dtype == torch.bfloat16
    assert_row(stats, "core/output", calls[0])


@pytest.mark.parametrize(
    "choose, names",
    [
        (lambda m: m[0], ["0"]),
        (lambda m: [m[3], m[0]], ["3", "0"]),
        (lambda m: "[01]", ["0", "1"]),
        (lambda m: lambda module: isinstance(module, nn.ReLU), ["1"]),
    ],
)
def test_ways_to_choose_modules(choose, names):
    learn = digits()
    assert fitted(learn, modules=choose(learn.model)).names == names


def test_an_unknown_name_lists_the_near_ones(tmp_path):
    learn = ZOO["gru"](tmp_path)
    with pytest.raises(ValueError, match="'haed'.*nearest are 'head'"):
        learn.fit(1, cbs=ActivationStats(modules="haed"))
    with pytest.raises(KeyError, match="'core/c'.*nearest are 'core/h'"):
        fitted(learn).layer_stats("core/c")


def test_only_fits_extend_the_history(learn):
    learn.add_cb(stats := ActivationStats(every=3)).fit(1)
    first = stats.to_frame()
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.get_preds()
    assert stats.to_frame().equals(first)
    learn.fit(1)
    assert stats.to_frame().step.unique().tolist() == [1, 4, 5, 8]


def test_is_forward_false_records_unscaled_gradients():
    learn, gradients = digits(), []

    def keep(args, out):
        out.register_hook(gradients.append)

    calls_of(learn.model[3], keep)
    stats = fitted(learn, CpuAmp(init_scale=256.0), is_forward=False)
    assert_row(stats, "3", gradients[0].float() / 256)


def test_a_deep_model_charts_a_stated_number_of_layers(run):
    stats = ActivationStats(every=9)
    digits(lambda: nn.Sequential(*(nn.LayerNorm(64) for _ in range(250)))).fit(1, cbs=bare(run, stats))
    charted = Board(run).under("act_mean/")
    assert (len(stats.names), len(charted), charted[-1]) == (250, MAX_CHARTED, "249")


def test_a_history_outlives_a_move_to_another_run(tmp_path):
    learn = digits(cbs=(stats := ActivationStats(every=4)))
    for cbs in ([], [bare(tmp_path / "a")], [bare(tmp_path / "a")], [bare(tmp_path / "b")], []):
        learn.fit(1, cbs=cbs)
    assert stats.to_frame().step.unique().tolist() == [1, 4, 5, 8, 9, 12, 13, 16, 17, 20]
    assert Board(tmp_path / "b").steps("act_mean/0") == [1, 4]


def test_a_module_under_vmap_is_left_out():
    class Mapped(nn.Sequential):
        def forward(self, x):
            return self[1](torch.vmap(self[0])(x))

    digits(lambda: Mapped(nn.Linear(64, 8), nn.Linear(8, 10))).fit(1, cbs=(stats := ActivationStats(strict=True)))
    assert stats.names == ["1"]
