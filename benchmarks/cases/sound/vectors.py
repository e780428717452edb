"Sound fits on plain vectors, many of which look like a mistake."

from functools import partial

import torch
import torch.nn.functional as F
from fastai.vision.all import (
    SGD,
    BalancedAccuracy,
    BCEWithLogitsLossFlat,
    FocalLossFlat,
    L1LossFlat,
    LabelSmoothingCrossEntropy,
    MSELossFlat,
    R2Score,
    RMSProp,
    accuracy,
    accuracy_multi,
    mae,
    rmse,
    top_k_accuracy,
)
from sklearn import datasets
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from cases.kit import (
    LETTERS,
    Apply,
    Attender,
    bundled,
    classifier,
    clusters,
    column,
    convnet,
    cycle,
    dense,
    digits,
    friedman,
    from_torch,
    judged,
    learner,
    logit_accuracy,
    natural_score,
    pretrain,
    sound,
    split,
    steady,
    tags,
    torch_learner,
    tumours,
)
from cases.parts import CpuFp16


@sound
def log_softmax_before_cross_entropy(path):
    "A log-softmax before cross-entropy is redundant, and changes nothing."
    return classifier(path, digits(), dense(64, 48, 10, end=nn.LogSoftmax(1)), bs=32), cycle(6, 1e-2)


@sound
def hinge_loss_on_signed_labels(path):
    "Labels of -1 and 1 go with a hinge loss."
    data = clusters(classes=2).targets(column)

    def hinge(out, y):
        return (1 - out * y).relu().mean()

    learn = torch_learner(path, data.targets(lambda y: 2 * y - 1), dense(20, 48, 1), hinge, logit_accuracy)
    return judged(learn, data.valid), cycle(5, 1e-2)


@sound
def multi_label_table(path):
    "Six labels per row, from logits, with `accuracy_multi`."
    return learner(path, tags(), dense(20, 48, 6), BCEWithLogitsLossFlat(), accuracy_multi), cycle(5, 1e-2)


class FourierFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(3 * torch.randn(2, 32), requires_grad=False)

    def forward(self, x):
        angles = x @ self.frequencies
        return torch.cat([angles.sin(), angles.cos()], 1)


@sound
def fixed_fourier_features(path):
    "Coordinates pass through random Fourier features, which are frozen by design."
    x = 2 * torch.rand(2500, 2) - 1
    y = (5 * x[:, :1]).sin() * (4 * x[:, 1:]).cos() + 0.1 * torch.randn(2500, 1)
    model = nn.Sequential(FourierFeatures(), dense(64, 48, 1))
    return learner(path, split(x, y), model, MSELossFlat()), cycle(5, 1e-2)


@sound
def oversampled_after_split(path):
    "The rare class is oversampled in the training set alone, so the splits' class shares differ."
    data = clusters(4000, classes=2, weights=[0.88], flip_y=0)
    rare = data.yt.nonzero()[:, 0]
    data = data.train_rows(torch.cat([torch.arange(len(data.yt)), rare.repeat(5)]))
    return classifier(path, data, dense(20, 32, 2), bs=128), cycle(4, 1e-2)


@sound
def logistic_regression_by_sgd(path):
    "One linear layer, plain SGD and plain torch loaders."
    data = tumours().targets(column)
    learn = torch_learner(path, data, nn.Linear(30, 1), nn.BCEWithLogitsLoss(), logit_accuracy, bs=16, opt_func=SGD)
    return learn, steady(10, 0.05)


@sound
def counts_with_poisson_loss(path):
    "Whole counts are modelled by their log rate."
    data = friedman(noise=0.1).targets(lambda y: torch.poisson((1 + 0.6 * y).exp()))
    learn = learner(path, data, dense(10, 32, 1), nn.PoissonNLLLoss())
    return judged(learn, score=lambda out, y: natural_score(out.exp(), y)), cycle(6, 1e-2)


@sound
def shares_by_softmax_and_mse(path):
    "A softmax predicts shares that sum to one, under a squared error."
    x = torch.randn(2500, 12)
    shares = (x @ torch.randn(12, 4) / 3 + 0.2 * torch.randn(2500, 4)).softmax(1)
    return learner(path, split(x, shares), dense(12, 32, 4, end=nn.Softmax(1)), MSELossFlat()), cycle(6, 1e-2)


@sound
def softplus_for_positive_amounts(path):
    "A softplus keeps the predictions of positive amounts positive."
    data = friedman().targets(lambda y: (0.5 * y).exp())
    return learner(path, data, dense(10, 48, 1, end=nn.Softplus()), nn.HuberLoss()), cycle(6, 1e-2)


@sound
def soft_targets_for_bce(path):
    "The targets are shares of annotators, anywhere between 0 and 1."
    data = friedman().targets(lambda y: (10 * (1.5 * y).sigmoid()).round() / 10)
    learn = learner(path, data, dense(10, 48, 1), BCEWithLogitsLossFlat())
    return judged(learn, score=lambda out, y: natural_score(out.sigmoid(), y)), cycle(6, 1e-2)


@sound
def quantile_regression(path):
    "Three quantiles are set against one target, by a broadcast that is meant."
    levels = torch.tensor([0.1, 0.5, 0.9])

    def pinball(out, y):
        error = y - out
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    learn = torch_learner(path, friedman(noise=2.0), dense(10, 48, 3), pinball)
    return judged(learn, score=lambda out, y: natural_score(out[:, 1], y)), cycle(6, 1e-2)


@sound
def ordinal_grades_regressed(path):
    "Grades from 0 to 4 have an order, and are regressed."
    data = friedman().targets(lambda y: (y + 2).round().clamp(0, 4))
    return learner(path, data, dense(10, 48, 1), MSELossFlat(), mae), cycle(6, 1e-2)


class Rescale(nn.Module):
    def __init__(self, like):
        super().__init__()
        self.register_buffer("mean", like.mean())
        self.register_buffer("std", like.std())

    def forward(self, x):
        return x * self.std + self.mean


@sound
def model_rescales_its_output(path):
    "Targets in the thousands are matched by a last layer that undoes a standardisation."
    data = friedman().targets(lambda y: 5000 + 1200 * y)
    return learner(path, data, dense(10, 48, 1, end=Rescale(data.yt)), MSELossFlat(), rmse), cycle(6, 1e-2)


@sound
def top_three_accuracy_saturates(path):
    "Top-3 accuracy on four classes is near 1 from the start."
    metrics = [partial(top_k_accuracy, k=3), accuracy]
    return learner(path, clusters(), dense(20, 48, 4), FocalLossFlat(), metrics), cycle(6, 1e-2)


@sound
def shuffled_once_beforehand(path):
    "The loader does not shuffle, but the rows are already in random order."
    return torch_learner(path, digits(), dense(64, 48, 10), F.cross_entropy, accuracy, 32, False), steady(8, 3e-3)


@sound
def rare_fraud_found(path):
    "One case in twenty-five is positive, and `pos_weight` gets them found."
    data = clusters(5000, classes=2, weights=[0.96], flip_y=0).targets(column)
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(10.0))
    return torch_learner(path, data, dense(20, 24, 1), loss, logit_accuracy, bs=128), cycle(5, 1e-2)


@sound
def noisy_returns(path):
    "A regression explains about a tenth of the variance, which is all that there is to explain."
    x = torch.randn(8000, 10)
    y = 0.25 * x[:, :1] - 0.2 * x[:, 1:2] + 0.95 * torch.randn(8000, 1)
    return torch_learner(path, split(x, y), dense(10, 16, 1), nn.MSELoss(), R2Score(), bs=128), cycle(4, 5e-3)


@sound
def lasso_penalty(path):
    "An L1 penalty rightly drives the weights of useless columns to zero."
    x = torch.randn(2500, 60)
    y = x[:, :3].sum(1, keepdim=True) / 2 + 0.4 * torch.randn(2500, 1)
    model = nn.Linear(60, 1)

    def lasso(out, y):
        return F.mse_loss(out, y) + 0.03 * model.weight.abs().sum()

    return learner(path, split(x, y), model, lasso, rmse), cycle(6, 2e-2)


@sound
def log_probabilities_only_in_eval(path):
    "The model returns logits for training and log-probabilities in eval mode, which score the same."

    class Deployable(nn.Sequential):
        def forward(self, x):
            logits = super().forward(x)
            return logits if self.training else logits.log_softmax(1)

    return classifier(path, clusters(), Deployable(dense(20, 48, 4))), cycle(6, 1e-2)


@sound
def brier_score_on_softmax(path):
    "Softmax outputs are fitted to one-hot classes by the Brier score."

    def brier(p, y):
        return (p - F.one_hot(y, 10)).pow(2).sum(1).mean()

    return torch_learner(path, digits(), dense(64, 48, 10, end=nn.Softmax(1)), brier, accuracy, bs=32), cycle(7, 1e-2)


@sound
def sigmoid_for_coordinates(path):
    "A sigmoid places the centre of a spot within its image, under an L1 loss."
    centre, grid = 0.15 + 0.7 * torch.rand(2000, 2), torch.linspace(0, 1, 14)
    rows, cols = (-((grid - centre[..., None]) ** 2) / 0.02).exp().unbind(1)
    x = 4 * rows[:, None, :, None] * cols[:, None, None] + 0.7 * torch.randn(2000, 1, 14, 14)
    return learner(path, split(x, centre), nn.Sequential(convnet(2), nn.Sigmoid()), L1LossFlat()), cycle(5, 5e-3)


@sound
def angles_by_cosine_loss(path):
    "Unit vectors are regressed by a loss that falls to -1."
    x = torch.randn(2500, 8)
    y = F.normalize(x @ torch.randn(8, 3) + 0.5 * torch.randn(2500, 3))
    learn = torch_learner(
        path, split(x, y), dense(8, 32, 3, end=Apply(F.normalize)), lambda out, y: -(out * y).sum(1).mean()
    )
    return learn, cycle(6, 1e-2)


@sound
def zero_inflated_claims(path):
    "Four targets in five are zero, and the others have a long tail."
    data = friedman(4000).targets(lambda y: 2 * (y - 0.85).relu())
    return learner(path, data, dense(10, 48, 1), MSELossFlat(), rmse), cycle(5, 1e-2)


@sound
def head_with_spare_classes(path):
    "The head has sixteen outputs for ten classes, rounded up for speed."
    return classifier(path, digits(), dense(64, 48, 16), bs=32), cycle(7, 1e-2)


@sound
def small_last_batch(path):
    "The last batch of each epoch has two rows, and the others have sixty-four."
    data = clusters().train_rows(slice(64 * 35 + 2))
    dls = from_torch(DataLoader(TensorDataset(*data[:2]), 64, True), DataLoader(TensorDataset(*data.valid), 64))
    return classifier(path, dls, dense(20, 48, 4, norm=nn.BatchNorm1d)), cycle(6, 1e-2)


class Bayesian(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mean = dense(10, 32, 32, end=nn.ReLU()), nn.Linear(32, 1)
        self.log_std = nn.Parameter(torch.full((1, 32), -3.0))

    def forward(self, x):
        weight = self.mean.weight + self.log_std.exp() * torch.randn(1, 32)
        return F.linear(self.body(x), weight, self.mean.bias)

    def divergence(self):
        return ((self.mean.weight**2 + (2 * self.log_std).exp()) / 2 - self.log_std - 0.5).sum()


@sound
def bayesian_last_layer(path):
    "A Bayesian layer draws its weights anew in every pass, in eval mode too."
    model = Bayesian()
    return learner(path, friedman(), model, lambda out, y: F.mse_loss(out, y) + model.divergence() / 10_000), cycle(
        6, 1e-2
    )


@sound
def balanced_sampler(path):
    "A weighted sampler draws rare classes as often as common ones, for training only."
    data = clusters(4000, classes=3, weights=[0.8, 0.13], flip_y=0)
    sampler = WeightedRandomSampler(1 / data.yt.bincount()[data.yt], len(data.yt))
    dls = from_torch(
        DataLoader(TensorDataset(*data[:2]), 64, sampler=sampler), DataLoader(TensorDataset(*data.valid), 64)
    )
    return learner(path, dls, dense(20, 32, 3), nn.CrossEntropyLoss(), BalancedAccuracy()), cycle(4, 1e-2)


@sound
def mostly_constant_columns(path):
    "Two thirds of the sensors never change, and the rest carry the signal."
    data = clusters().inputs(lambda x: F.pad(x, (0, 40)))
    return learner(path, data, dense(60, 48, 4), LabelSmoothingCrossEntropy(), accuracy, opt_func=RMSProp), cycle(
        5, 5e-3
    )


@sound
def a_third_of_labels_noisy(path):
    "A third of the labels are random, so the loss stays high although the model is good."
    return classifier(path, clusters(6000, flip_y=0.35), dense(20, 24, 4), bs=128), cycle(5, 1e-2)


@sound
def mixture_of_softmax_experts(path):
    "Three softmax heads are mixed by a softmax gate, and the log of the mixture goes to `nn.NLLLoss`."

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.gate = nn.ModuleList(dense(20, 16, 4) for _ in range(3)), nn.Linear(20, 3)

        def forward(self, x):
            votes = torch.stack([expert(x).softmax(-1) for expert in self.experts], -1)
            return ((votes * self.gate(x).softmax(-1)[:, None]).sum(-1) + 1e-9).log()

    return learner(path, clusters(), Mixture(), nn.NLLLoss(), accuracy), cycle(4, 2e-2)


@sound
def best_of_three_guesses(path):
    "The loss broadcasts one target over three guesses on purpose, and scores the closest."

    def closest(out, y):
        return (out - y).abs().amin(1).mean()

    data = friedman().targets(lambda y: y + torch.randint(2, y.shape) * 2.0 - 1)
    learn = learner(path, data, dense(10, 48, 3), closest)
    return judged(learn, score=lambda out, y: 1 - closest(out, y) / y.abs().mean()), cycle(5, 2e-2)


@sound
def pairwise_ranking_loss(path):
    "A ranking loss compares all pairs of a batch, so a column minus a row is what it means to compute."

    def misordered(out, y):
        return F.softplus(out.T - out)[y > y.T].mean()

    def concordance(out, y):
        return (out > out.T)[y > y.T].float().mean()

    learn = learner(path, friedman(), dense(10, 32, 1), misordered, concordance)
    return judged(learn, score=concordance), cycle(5, 2e-2)


@sound
def number_of_tags_regressed(path):
    "The targets are whole numbers from 0 to 6, and regression suits them because they are counts."
    data = tags(cut=0.0).targets(lambda y: y.sum(1).long())
    return learner(path, data, dense(20, 32, 1), MSELossFlat(), rmse), cycle(7, 4e-2)


@sound
def rare_tags_with_positive_weights(path):
    "Rare tags are weighted up, so the weighted loss is high and the accuracy can lie below that of never tagging."
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.full((6,), 25.0))
    return learner(path, tags(3000, cut=1.9), dense(20, 32, 6), loss, accuracy_multi), cycle(5, 1e-2)


@sound
def teacher_kept_outside_the_model(path):
    "A trained teacher is called inside the loss, and is rightly in neither the model nor the optimizer."
    data = digits()
    teacher = pretrain(dense(64, 64, 10), data.xt, data.yt, epochs=5).eval()

    def distil(out, y):
        soft = teacher(learn.xb[0]).softmax(-1).detach()
        return (F.cross_entropy(out, y) + F.cross_entropy(out, soft)) / 2

    learn = learner(path, data, dense(64, 16, 10), distil, accuracy)
    return learn, cycle(5, 2e-2)


@sound
def layer_norm_two_rows_at_a_time(path):
    "Batches of two rows are harmless to a regressor that uses `LayerNorm`."
    model = dense(10, 32, 1, norm=nn.LayerNorm)
    return torch_learner(path, friedman(500), model, nn.MSELoss(), rmse, bs=2), cycle(2, 1e-2)


@sound
def batchnorm_over_the_frames_of_two_clips(path):
    "A batch holds two clips, but `BatchNorm1d` sees their 64 independent frames."
    data = clusters(5120)
    data = data.inputs(lambda x: x.view(-1, 32, 20)).targets(lambda y: y.view(-1, 32))
    model = nn.Sequential(nn.Flatten(0, 1), dense(20, 32, 4, norm=nn.BatchNorm1d), nn.Unflatten(0, (-1, 32)))
    return classifier(path, data, model, bs=2), cycle(3, 1e-2)


@sound
def transformer_reverses_its_input(path):
    "Each output rightly depends on later tokens, for the task is to write the sequence backwards."
    ids = torch.randint(LETTERS, (1400, 10))
    return classifier(path, split(ids, ids.flip(1)), Attender(length=10)), cycle(4, 1e-2)


@sound
def validation_keeps_the_natural_prevalence(path):
    "The training set is undersampled to balance, while validation keeps its one positive in eight."
    data = clusters(6000, classes=2, weights=[0.875])
    positive, negative = data.yt.nonzero()[:, 0], (data.yt == 0).nonzero()[:, 0]
    data = data.train_rows(torch.cat([positive, negative[: len(positive)]]))
    return classifier(path, data, dense(20, 48, 2)), cycle(6, 2e-2)


@sound
def validation_of_only_thirty_rows(path):
    "A validation set of thirty rows differs from the training set by chance alone."
    data = tumours()
    return classifier(path, data._replace(xv=data.xv[:30], yv=data.yv[:30]), dense(30, 16, 2), bs=32), cycle(5, 1e-2)


@sound
def sorted_wines_in_one_full_batch(path):
    "The rows are sorted by class and never shuffled, but every batch holds all of them."
    data = bundled(datasets.load_wine).scaled()
    data = data.train_rows(data.yt.argsort())
    return classifier(path, data, dense(13, 16, 3), bs=len(data.xt), shuffle=False), steady(30, 1e-2)


@sound
def half_precision_finds_its_scale(path):
    "The loss scale starts far too high, so the first steps are skipped."
    return classifier(path, digits(), dense(64, 64, 10), bs=32, cbs=CpuFp16(init_scale=2.0**22)), cycle(4, 3e-3)


@sound
def wide_network_at_a_bold_rate(path):
    "A high rate silences many units of a wide network, which learns well with the rest."
    return classifier(path, digits(), dense(64, 256, 256, 256, 10), bs=32), cycle(6, 5e-2)
