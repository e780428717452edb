"Sound fits on pictures and masks, many of which look like a mistake."

import copy
from functools import partial

import torch
import torch.nn.functional as F
from fastai.vision.all import (
    SGD,
    BCEWithLogitsLossFlat,
    Brightness,
    Callback,
    CrossEntropyLossFlat,
    CutMix,
    DataLoaders,
    DiceLoss,
    DiceMulti,
    F1ScoreMulti,
    Flip,
    FocalLossFlat,
    L1LossFlat,
    MSELossFlat,
    MultiCategoryBlock,
    RandomErasing,
    RegressionBlock,
    TfmdDL,
    accuracy,
    accuracy_multi,
    foreground_acc,
    params,
    ranger,
    rmse,
)
from torch import nn

from cases.kit import (
    ON_CPU,
    Apply,
    binary_masks,
    body_and_head,
    classifier,
    conv_body,
    convnet,
    cycle,
    dense,
    fine_tune,
    flat_cos,
    garment_bytes,
    garments,
    image_dls,
    judged,
    learner,
    logit_accuracy,
    natural_score,
    normalise,
    outfits,
    pixel_accuracy,
    pooled_convnet,
    pretrain,
    segmenter,
    silhouettes,
    sound,
    split,
    steady,
    torch_learner,
)
from cases.parts import placed_garments, teacher_probabilities, wide_convnet


@sound
def sigmoid_masks_with_dice_loss(path):
    "A sigmoid feeds a soft Dice loss, which wants probabilities."

    def dice_loss(p, y):
        return 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)

    return learner(path, binary_masks(), segmenter(1, nn.Sigmoid()), dice_loss, bs=32), cycle(4, 2e-2)


@sound
def softmax_then_own_log(path):
    "The model ends in a softmax, and the loss takes the logarithm itself."

    def log_loss(p, y):
        return F.nll_loss(p.clamp_min(1e-8).log(), y)

    return learner(path, garments(), dense(196, 64, 10, end=nn.Softmax(1)), log_loss, accuracy), cycle(5, 5e-3)


@sound
def distillation_with_kl(path):
    "A student's log-softmax is matched to a teacher's probabilities."
    data, test = teacher_probabilities()
    model = dense(196, 48, 10, end=nn.LogSoftmax(1))
    return judged(learner(path, data, model, nn.KLDivLoss(reduction="batchmean")), test), cycle(5, 1e-2)


@sound
def pretrained_body_fine_tuned(path):
    "A body pretrained on six classes gets a new head for the other four, by `fine_tune`."
    body = pretrain(convnet(6), *garments(2000, (0, 2, 3, 5, 6, 8))[:2])[0]
    model = nn.Sequential(body, convnet(4)[1])
    return classifier(path, garments(2000, (1, 4, 7, 9)), model, splitter=body_and_head), fine_tune(3, 5e-3)


@sound
def two_images_per_batch_segmentation(path):
    "Batches of two images still give each BatchNorm channel hundreds of values."
    return learner(path, binary_masks(250), segmenter(), BCEWithLogitsLossFlat(), logit_accuracy, bs=2), cycle(3, 1e-2)


@sound
def group_norm_on_small_batches(path):
    "Batches of four go through GroupNorm."
    return classifier(path, garments(750), convnet(norm=partial(nn.GroupNorm, 4)), bs=4), cycle(2, 3e-3)


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = dense(196, 64, 16), dense(8, 64, 196)

    def forward(self, x):
        mean, log_var = self.encode(x).chunk(2, 1)
        return self.decode(mean + torch.randn_like(mean) * (log_var / 2).exp()), mean, log_var


@sound
def variational_autoencoder(path):
    "A VAE samples its code in eval mode too, as its bound requires."

    def negative_elbo(out, y):
        logits, mean, log_var = out
        divergence = (mean**2 + log_var.exp() - 1 - log_var).sum() / 2
        return (F.binary_cross_entropy_with_logits(logits, y, reduction="sum") + divergence) / len(y)

    x = garment_bytes()[0].flatten(1) / 255
    learn = learner(path, split(x, x), Variational(), negative_elbo)
    return judged(learn, score=lambda out, y: natural_score(out.sigmoid(), y)), cycle(5, 1e-2)


@sound
def heavy_dropout(path):
    "Half the units are dropped in training, so the validation loss is the lower one."
    return classifier(path, garments(), dense(196, 128, 64, 10, drop=0.5)), cycle(5, 5e-3)


@sound
def flips_for_training_only(path):
    "A `DataBlock` flips its training images, and leaves the validation images alone."
    x, y = garment_bytes(900)
    return classifier(path, image_dls(path, x, y.tolist(), batch_tfms=[Flip()]), convnet()), cycle(3, 1e-2)


@sound
def firm_weight_decay(path):
    "A decoupled weight decay of 0.3 suits a small CNN with BatchNorm."
    return classifier(path, garments(), convnet()), cycle(4, 1e-2, wd=0.3)


@sound
def three_class_segmentation(path):
    "Cross-entropy over the channel axis of three-class masks."
    data, loss = silhouettes(levels=(40, 160), noise=0.3), CrossEntropyLossFlat(axis=1)
    return learner(path, data, segmenter(3), loss, pixel_accuracy, bs=32), flat_cos(4, 1e-2)


@sound
def denoising_autoencoder(path):
    "The target is the input without its noise."
    clean = normalise(garment_bytes(1000)[0])
    data = split(clean + 0.4 * torch.randn_like(clean), clean)
    return learner(path, data, segmenter(), MSELossFlat(), bs=32), cycle(4, 2e-2)


@sound
def tanh_decoder_for_signed_images(path):
    "A tanh rebuilds images that were scaled to lie between -1 and 1."
    x = garment_bytes()[0].flatten(1) / 127.5 - 1
    return torch_learner(path, split(x, x), dense(196, 64, 196, end=nn.Tanh()), nn.L1Loss()), cycle(6, 1e-2)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.centres = dense(196, 64, 16), nn.Parameter(torch.randn(10, 16))

    def forward(self, x):
        return F.normalize(self.body(x)) @ F.normalize(self.centres).T


@sound
def cosines_scaled_in_the_loss(path):
    "The outputs are cosines, which the loss turns into logits by a temperature."
    return learner(path, garments(), Cosine(), lambda out, y: F.cross_entropy(16 * out, y), accuracy), cycle(6, 1e-2)


@sound
def void_pixels_ignored(path):
    "The masks hold 255 at their borders, and the loss ignores that index."
    data = silhouettes().targets(lambda y: F.pad(y[:, 1:-1, 1:-1], (1, 1, 1, 1), value=255))

    def known_accuracy(out, y):
        return (out.argmax(1) == y)[y != 255].float().mean()

    learn = learner(path, data, segmenter(2), CrossEntropyLossFlat(axis=1, ignore_index=255), known_accuracy, bs=32)
    return judged(learn, score=known_accuracy), cycle(5, 1e-2)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 4, bias=False), nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@sound
def low_rank_adapters(path):
    "A trained network is frozen, and adapted to upside-down images by adapters that start at zero."
    model = pretrain(dense(196, 64, 10), *garments()[:2], epochs=4)
    model[1], model[3] = LowRank(model[1]), LowRank(model[3])
    return classifier(path, garments().inputs(lambda x: x.flip(2)), model), cycle(6, 2e-2)


@sound
def small_batches_with_fixed_statistics(path):
    "A pretrained CNN is tuned on pairs of images, with its BatchNorm layers kept in eval mode."

    class KeepStatistics(Callback):
        def before_batch(self):
            self.model[0].eval()

    data = garments(4000)
    model = pretrain(convnet(), data.xt[300:1300], data.yt[300:1300], epochs=1)
    return classifier(path, data.train_rows(slice(300)), model, bs=2, cbs=KeepStatistics()), cycle(2, 5e-4)


@sound
def in_batch_negatives(path):
    "A contrastive loss compares the items of a batch, while the model treats each alone."
    x = normalise(garment_bytes()[0])
    halves = torch.stack([x[:, 0, :7], x[:, 0, 7:]], 1).flatten(2)
    tower = nn.Sequential(nn.Linear(98, 64), nn.ReLU(), nn.Linear(64, 16), Apply(partial(F.normalize, dim=-1)))

    def contrast(out, _):
        return F.cross_entropy(10 * out[:, 0] @ out[:, 1].T, torch.arange(len(out)))

    learn = learner(path, split(halves, torch.zeros(len(x))), tower, contrast)
    return judged(learn, score=lambda out, y: -contrast(out[:64], y)), cycle(6, 1e-2)


class DropPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 48))

    def forward(self, x):
        keep = (torch.rand(len(x), 1) > 0.2) / 0.8 if self.training else 1
        return x + keep * self.branch(x)


@sound
def stochastic_depth(path):
    "Residual branches are dropped at random in training only."
    model = nn.Sequential(nn.Flatten(), nn.Linear(196, 48), DropPath(), DropPath(), nn.Linear(48, 10))
    return classifier(path, garments(), model), cycle(4, 5e-3)


@sound
def validation_sorted_by_class(path):
    "The validation set is sorted by class, which does no harm."
    data = garments()
    order = data.yv.argsort()
    return classifier(path, data._replace(xv=data.xv[order], yv=data.yv[order]), convnet()), cycle(4, 1e-2)


@sound
def erasing_and_brightness(path):
    "Strong augmentation makes the training images look different from the validation images."
    x, y = garment_bytes(900, (0, 1, 4, 7, 8))
    dls = image_dls(path, x, y.tolist(), batch_tfms=[Brightness(0.4, p=1.0), RandomErasing(0.8)])
    return classifier(path, dls, convnet(5)), cycle(3, 1e-2)


@sound
def two_garments_per_image(path):
    "A CNN tags images that show two garments, trained by Ranger."
    model = nn.Sequential(conv_body(), nn.Flatten(), nn.Linear(32 * 4 * 7, 10))
    return learner(path, outfits(), model, BCEWithLogitsLossFlat(), F1ScoreMulti(), opt_func=ranger), flat_cos(4, 2e-2)


@sound
def soft_capped_logits(path):
    "A tanh caps the logits at 15, far above what they need."
    model = dense(196, 64, 10, end=Apply(lambda out: 15 * torch.tanh(out / 15)))
    return classifier(path, garments(), model), cycle(6, 5e-3)


@sound
def fastai_dice_loss(path):
    "fastai's `DiceLoss` and `DiceMulti` on three classes."
    data = silhouettes(levels=(40, 160), noise=0.3)
    return learner(path, data, segmenter(3), DiceLoss(), DiceMulti(), bs=32), cycle(5, 2e-2)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kind, self.ink = dense(196, 64, 48, end=nn.ReLU()), nn.Linear(48, 10), nn.Linear(48, 1)

    def forward(self, x):
        features = self.body(x)
        return self.kind(features), self.ink(features)


@sound
def two_tasks_two_targets(path):
    "One body serves a classifier and a regression, with a target for each."
    data = garments()
    train, valid = (list(zip(x, y, x.mean((2, 3)))) for x, y in (data[:2], data.valid))
    dls = DataLoaders(TfmdDL(train, shuffle=True, **ON_CPU), TfmdDL(valid, **ON_CPU), device="cpu")
    dls.n_inp = 1

    def both(out, kind, ink):
        return F.cross_entropy(out[0], kind) + F.mse_loss(out[1], ink)

    def kind_accuracy(out, kind, ink):
        return accuracy(out[0], kind)

    return judged(learner(path, dls, TwoHeads(), both, kind_accuracy), data.valid), cycle(5, 5e-3)


@sound
def perfect_from_the_first_epoch(path):
    "Trousers and sneakers are so unlike that the accuracy is flat at the top."
    return classifier(path, garments(2000, (1, 7)), convnet(2), bs=32), cycle(3, 5e-3)


class Averaged(nn.Module):
    def __init__(self, online):
        super().__init__()
        self.online, self.average = online, copy.deepcopy(online).requires_grad_(False)

    def forward(self, x):
        return (self.online if self.training else self.average)(x)


class UpdateAverage(Callback):
    @torch.no_grad()
    def after_step(self):
        for slow, fast in zip(self.model.average.parameters(), self.model.online.parameters()):
            slow.lerp_(fast, 0.1)


@sound
def moving_average_copy(path):
    "A frozen copy of the fresh network follows it as a moving average, and is the one that is validated."
    return classifier(path, garments(), Averaged(dense(196, 64, 10)), cbs=UpdateAverage()), steady(5, 3e-3)


@sound
def linear_probe_left_out_of_optimizer(path):
    "A trained body is frozen, and the splitter rightly hands over the head alone."
    model = pretrain(dense(196, 96, 10), *garments()[:2], epochs=4).requires_grad_(False)
    model[-1] = nn.Linear(96, 10)
    return classifier(path, garments(), model, splitter=lambda m: params(m[-1])), cycle(5, 1e-2)


@sound
def instance_norm_one_image_at_a_time(path):
    "An image-to-image network with InstanceNorm trains on batches of one."
    clean = normalise(garment_bytes(250)[0])
    model = segmenter(norm=partial(nn.InstanceNorm2d, affine=True))
    return torch_learner(path, split(clean + 0.5 * torch.randn_like(clean), clean), model, F.l1_loss, bs=1), cycle(
        3, 5e-3
    )


@sound
def diffusion_noise_from_a_callback(path):
    "A callback noises each batch afresh in both splits, and the model learns to predict that noise."

    class AddNoise(Callback):
        def before_batch(self):
            noise, level = torch.randn_like(self.x), 0.3 + 0.4 * torch.rand(len(self.x), 1, 1, 1)
            self.learn.xb, self.learn.yb = ((1 - level).sqrt() * self.x + level.sqrt() * noise,), (noise,)

    data = garments(1000)
    noise = torch.randn_like(data.xv)
    learn = learner(path, data, segmenter(), MSELossFlat(), bs=32, cbs=AddNoise())
    return judged(learn, ((data.xv + noise) / 2**0.5, noise)), cycle(5, 2e-2)


@sound
def classes_dealt_in_turn(path):
    "The unshuffled rows cycle through the classes, so every batch is balanced."
    data = garments()
    turn = F.one_hot(data.yt).cumsum(0).gather(1, data.yt[:, None])[:, 0]
    data = data.train_rows((10 * turn + data.yt).argsort()[:2000])
    return classifier(path, data, convnet(), shuffle=False), cycle(4, 1e-2)


@sound
def cutmix_on_garments(path):
    "CutMix blends the training images and their labels."
    return classifier(path, garments(), convnet(), cbs=CutMix()), cycle(5, 1e-2)


@sound
def warm_restarts_with_l2(path):
    "SGD with classic L2 decay restarts its rate twice."
    opt_func = partial(SGD, mom=0.9, decouple_wd=False)
    learn = classifier(path, garments(), convnet(), opt_func=opt_func, wd=5e-3)
    return learn, lambda learn, cbs: learn.fit_sgdr(3, 1, 0.03, cbs=cbs)


@sound
def pixel_probabilities_into_bce(path):
    "A segmenter ends in a sigmoid, and its loss is the one that expects probabilities."
    return torch_learner(path, binary_masks(700), segmenter(1, nn.Sigmoid()), nn.BCELoss(), bs=32), cycle(3, 2e-2)


@sound
def centres_in_pixels_with_a_scaled_sigmoid(path):
    "A locator's sigmoid is stretched to the width of the image, to suit targets in pixels."
    images, centres = placed_garments(500)
    dls = image_dls(path, images, centres.tolist(), RegressionBlock)
    model = nn.Sequential(convnet(2), Apply(lambda x: 14 * x.sigmoid()))
    return learner(path, dls, model, L1LossFlat(), rmse), cycle(3, 5e-3)


@sound
def focal_segmenter_scored_on_foreground(path):
    "A segmenter uses fastai's focal loss on the channel axis and a metric that ignores the background."
    data = silhouettes(600, (40, 170))
    return learner(path, data, segmenter(3), FocalLossFlat(axis=1), foreground_acc, bs=32), cycle(3, 2e-2)


def tagged_garment_dls(path, n=400):
    "A `DataBlock` of two garments side by side, with a list of tags for each image."
    images, labels = garment_bytes(2 * n, (0, 1, 5, 8, 9))
    names = [[f"tag_{label}" for label in sorted(set(pair))] for pair in labels.view(2, n).T.tolist()]
    return image_dls(path, torch.cat([images[:n], images[n:]], -1), names, MultiCategoryBlock)


@sound
def tagged_images_with_a_low_threshold(path):
    "A multi-label `DataBlock` keeps its default loss, and is scored at a threshold of 0.2."
    metric = partial(accuracy_multi, thresh=0.2)
    return learner(path, tagged_garment_dls(path), wide_convnet(5), None, metric), cycle(3, 1e-2)


@sound
def frozen_edge_filters(path):
    "The first convolution is frozen at hand-written blur and Sobel filters."
    smooth, slope = torch.tensor([1.0, 2, 1]) / 4, torch.tensor([-1.0, 0, 1])
    filters = nn.Conv2d(1, 3, 3, padding=1, bias=False)
    kernels = torch.stack([smooth.outer(smooth), smooth.outer(slope), slope.outer(smooth)])
    filters.weight = nn.Parameter(kernels[:, None], requires_grad=False)
    return classifier(path, garments(2000), nn.Sequential(filters, convnet(n_in=3))), cycle(3, 1e-2)


@sound
def briefly_pretrained_body_at_a_lower_rate(path):
    "A body that was pretrained for two epochs is frozen and then tuned at a tenth of the head's rate."
    data = garments(2400)
    model = pretrain(pooled_convnet(), data.xt[:1100], data.yt[:1100], lr=1e-2)
    model[1] = nn.Linear(32, 10)
    learn = classifier(path, data.train_rows(slice(1100, None)), model, splitter=body_and_head, bs=32)
    return learn, fine_tune(2, 4e-2, lr_mult=10)


@sound
def decay_of_one_at_a_low_rate(path):
    "A decoupled weight decay of 1 is mild at this learning rate and length of fit."
    return classifier(path, garments(2500), convnet()), cycle(3, 3e-3, wd=1.0)


@sound
def upscaler_whose_input_resembles_its_target(path):
    "A super-resolution model's input is a blurred copy of its target."
    sharp = normalise(garment_bytes(700)[0])
    blurred = F.interpolate(F.avg_pool2d(sharp, 2), scale_factor=2, mode="bilinear")
    return learner(path, split(blurred, sharp), segmenter(), MSELossFlat(), rmse, bs=32), cycle(4, 3e-2)
