"Sound fits on text and series, many of which look like a mistake."

from functools import partial

import torch
import torch.nn.functional as F
from fastai.text.all import (
    AWD_LSTM,
    awd_lstm_clas_config,
    text_classifier_learner,
)
from fastai.vision.all import (
    CrossEntropyLossFlat,
    GradientClip,
    MSELossFlat,
    Perplexity,
    accuracy,
    mae,
    rmse,
)
from torch import nn

from cases.kit import (
    ALPHABET,
    LETTERS,
    WORDS,
    Apply,
    Attender,
    Bag,
    Recurrent,
    classifier,
    cycle,
    dense,
    documents,
    forecasts,
    hide_future,
    judged,
    learner,
    messages,
    natural_score,
    next_letters,
    passages,
    pixel_accuracy,
    pretrain,
    series,
    sound,
    split,
    standardised,
    text_dls,
    torch_learner,
    waves,
)
from cases.parts import OwnAttention, WordConvolutions, letter_convolution, letter_model


@sound
def frozen_trained_word_vectors(path):
    "Word vectors from an earlier fit are loaded and frozen."
    model = Bag()
    vectors = pretrain(Bag(), *documents(6000)[:2], epochs=3, lr=3e-2).embed.weight.detach()
    model.embed = nn.Embedding.from_pretrained(vectors)
    return classifier(path, documents(), model), cycle(4, 2e-2)


class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.rnn(x.transpose(0, 1))[0].mean(0))


@sound
def time_major_lstm(path):
    "An LSTM without `batch_first` gets its input transposed to suit."
    return classifier(path, waves(), TimeMajor()), cycle(5, 2e-2)


@sound
def causal_transformer(path):
    "A next-letter transformer with a proper mask."
    return classifier(path, next_letters(), Attender(mask=hide_future), bs=32), cycle(3, 1e-2)


@sound
def masked_letter_model(path):
    "A bidirectional model fills in masked letters, and the loss ignores the others."
    rows = passages(2500)
    hidden = torch.rand(rows.shape) < 0.2
    data = split(rows.masked_fill(hidden, LETTERS), rows.masked_fill(~hidden, -100))
    model = Recurrent(LETTERS, tokens=LETTERS + 1, every=True, cell=nn.LSTM, bidirectional=True)
    learn = learner(path, data, model, CrossEntropyLossFlat(), bs=32)
    return judged(learn, score=lambda out, y: natural_score(out[y >= 0], y[y >= 0])), cycle(3, 2e-2)


@sound
def forecast_in_time_order(path):
    "Overlapping windows are trained on in time order, and validated on the latest."
    return torch_learner(path, forecasts(series()), Recurrent(1), nn.MSELoss(), shuffle=False), cycle(4, 1e-2)


@sound
def mostly_padding(path):
    "Short documents are padded to 64 tokens, so three quarters of every input is the same."
    data = documents().inputs(lambda ids: F.pad(ids, (0, 48)))
    model = nn.Sequential(nn.EmbeddingBag(WORDS, 16, padding_idx=0), nn.Linear(16, 4))
    return classifier(path, data, model), cycle(5, 3e-2)


@sound
def awd_lstm_text_classifier(path):
    "`text_classifier_learner` from scratch, on batches that are sorted by length."
    config = awd_lstm_clas_config | {"emb_sz": 24, "n_hid": 32, "n_layers": 1}
    dls = text_dls(path, *messages())
    learn = text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False, drop_mult=0.3, metrics=accuracy)
    return learn, cycle(3, 1e-2)


class Reservoir(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.readout = nn.RNN(1, 64, batch_first=True).requires_grad_(False), nn.Linear(64, 1)
        nn.init.orthogonal_(self.rnn.weight_hh_l0, 0.9)

    def forward(self, x):
        return self.readout(self.rnn(x)[0][:, -1])


@sound
def echo_state_network(path):
    "A reservoir stays random by design, and only its readout is trained."
    return learner(path, forecasts(series()), Reservoir(), MSELossFlat()), cycle(6, 2e-2)


@sound
def sinusoidal_positions_frozen(path):
    "A transformer's position table is a frozen embedding of sines and cosines."
    model = Attender(4, WORDS, length=16)
    angles = torch.arange(16)[:, None] / 100 ** torch.linspace(0, 1, 16)
    model.position = nn.Embedding.from_pretrained(torch.cat([angles.sin(), angles.cos()], 1))
    return classifier(path, documents(4000, signal=0.4), nn.Sequential(model, Apply(lambda x: x.mean(1)))), cycle(
        3, 1e-2
    )


@sound
def bidirectional_tagger(path):
    "A bidirectional GRU marks the letters after which a space was removed."
    rows = passages(2500, 30)
    space = rows == ALPHABET.index(" ")
    letters = space.int().argsort(dim=1, stable=True)[:, :16]
    data = split(rows.gather(1, letters), space.roll(-1, 1).gather(1, letters).long())
    model = Recurrent(2, tokens=LETTERS, every=True, bidirectional=True)
    return classifier(path, data, model), cycle(4, 3e-2)


@sound
def dilated_causal_convolutions(path):
    "A stack of left-padded convolutions predicts the next letter."
    layers = [nn.Embedding(LETTERS, 32), Apply(lambda x: x.transpose(1, 2))]
    for dilation in 1, 2:
        layers += [nn.ConstantPad1d((dilation, 0), 0.0), nn.Conv1d(32, 32, 2, dilation=dilation), nn.GELU()]
    model = nn.Sequential(*layers, nn.Conv1d(32, LETTERS, 1))
    learn = torch_learner(path, next_letters(), model, nn.CrossEntropyLoss(), bs=32)
    return judged(learn, score=pixel_accuracy), cycle(4, 2e-2)


@sound
def stateful_language_model(path):
    "An AWD-LSTM carries its state from batch to batch, and reports perplexity."
    return letter_model(path, metrics=[Perplexity()]), cycle(3, 3e-2)


@sound
def yesterday_predicts_today(path):
    "In a smooth series, the last known value is honestly very close to the target."
    return learner(path, forecasts(series(noise=0.02)), dense(16, 32, 1), MSELossFlat(), mae), cycle(6, 1e-2)


@sound
def sparse_word_counts(path):
    "Nineteen in twenty inputs are zero in a bag of words."
    data = documents().inputs(lambda ids: torch.zeros(len(ids), WORDS).scatter_add_(1, ids, torch.ones(ids.shape)))
    return classifier(path, data, nn.Linear(WORDS, 4)), cycle(6, 1e-2)


@sound
def random_kernels_for_series(path):
    "As in ROCKET, random convolutions stay fixed, and a linear layer learns from their maxima."
    kernels = nn.Conv1d(1, 128, 11, padding=5).requires_grad_(False)
    pool = nn.Sequential(nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.BatchNorm1d(128, affine=False))
    model = nn.Sequential(kernels, pool, nn.Linear(128, 4))
    return classifier(path, waves().inputs(lambda x: x.transpose(1, 2)), model), cycle(6, 1e-2)


class Packed(Recurrent):
    def forward(self, ids):
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(ids), (ids > 0).sum(1), True, enforce_sorted=False)
        return self.head(self.rnn(packed)[1][-1])


@sound
def packed_sequences(path):
    "Packing reorders the documents of a batch by length, and puts them back."
    data = documents(signal=0.6).inputs(lambda ids: ids * (torch.arange(16) < torch.randint(6, 17, (len(ids), 1))))
    return torch_learner(path, data, Packed(4, tokens=WORDS), F.cross_entropy, accuracy), cycle(3, 1e-2)


@sound
def spelling_corrector(path):
    "A bidirectional LSTM restores letters in place, so most targets equal their inputs."
    clean = passages()
    typed = torch.where(torch.rand(clean.shape) < 0.2, torch.randint_like(clean, LETTERS), clean)
    model = Recurrent(LETTERS, tokens=LETTERS, every=True, cell=nn.LSTM, bidirectional=True)
    return classifier(path, split(typed, clean), model, bs=32), cycle(4, 2e-2)


@sound
def next_letter_from_a_window(path):
    "Attention without a mask reads a whole window, and predicts only the letter after it."
    rows = passages(6000, 7)
    model = nn.Sequential(Attender(length=6), Apply(lambda out: out[:, -1]))
    return classifier(path, split(rows[:, :-1], rows[:, -1]), model), cycle(3, 1e-2)


@sound
def loss_shifts_the_targets(path):
    "The target is the input itself, and the loss shifts it by one, as Hugging Face's models do."
    rows = passages()

    def shifted(out, y):
        return F.cross_entropy(out[:, :-1].flatten(0, 1), y[:, 1:].flatten())

    learn = torch_learner(path, split(rows, rows), Attender(mask=hide_future), shifted, bs=32)
    return judged(learn, score=lambda out, y: natural_score(out[:, :-1], y[:, 1:])), cycle(3, 1e-2)


@sound
def trend_moves_the_validation_period(path):
    "A rising series leaves its training range, and the model forecasts relative to each window's last value."

    class Relative(nn.Sequential):
        def forward(self, x):
            return super().forward(x - x[:, -1:]) + x[:, -1]

    data = forecasts(standardised(series() + torch.linspace(0, 6, 2500)))
    return learner(path, data, Relative(dense(16, 32, 1)), MSELossFlat(), mae), cycle(6, 1e-2)


@sound
def letters_with_classes_on_axis_one(path):
    "A language model returns (batch, class, time) for torch's cross-entropy, and its metric uses that axis."
    model = nn.Sequential(Recurrent(LETTERS, tokens=LETTERS, every=True), Apply(lambda x: x.mT))
    learn = torch_learner(path, next_letters(1500), model, nn.CrossEntropyLoss(), partial(accuracy, axis=1))
    return judged(learn, score=pixel_accuracy), cycle(4, 2e-2)


@sound
def megawatts_restored_by_the_model(path):
    "A forecaster's targets are in the thousands, and its last layer undoes the scaling of its inputs."
    data = forecasts(series(2000)).targets(lambda y: 4200 + 650 * y)
    model = nn.Sequential(Recurrent(1, cell=nn.LSTM), Apply(lambda x: 4200 + 650 * x))
    return learner(path, data, model, MSELossFlat(), rmse), cycle(4, 1e-2)


@sound
def padded_letters_ignored_by_the_loss(path):
    "A third of a language model's targets are -100, which its loss and its metric both skip."

    def real_accuracy(out, y):
        return (out.argmax(-1) == y)[y >= 0].float().mean()

    rows = passages(1500, 25)
    padded = torch.arange(24) >= torch.randint(8, 25, (len(rows), 1))
    data = split(rows[:, :-1].masked_fill(padded, LETTERS), rows[:, 1:].masked_fill(padded, -100))
    model = Recurrent(LETTERS, tokens=LETTERS + 1, every=True)
    learn = learner(path, data, model, CrossEntropyLossFlat(), real_accuracy)
    return judged(learn, score=real_accuracy), cycle(4, 2e-2)


@sound
def registered_layers_also_kept_in_a_list(path):
    "Convolutions are called from a Python list, but each was registered with `add_module`."
    model = WordConvolutions(list)
    for i, layer in enumerate(model.convs):
        model.add_module(f"conv_{i}", layer)
    return classifier(path, documents(1200, signal=0.4), model), cycle(4, 3e-2)


@sound
def tied_letter_embeddings(path):
    "The head of a causal transformer shares its weight with the embedding."
    model = Attender(mask=hide_future)
    nn.init.normal_(model.position.weight, std=0.1)
    model.embed.weight = model.head.weight
    return classifier(path, next_letters(1500), model), cycle(4, 1e-2)


@sound
def transformer_transposed_around_its_layer(path):
    "A transformer layer keeps `batch_first=False`, and the model transposes before and after it."
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1)
    swap, pool = Apply(lambda x: x.transpose(0, 1)), Apply(lambda x: x.mean(0))
    model = nn.Sequential(nn.Embedding(WORDS, 16), swap, layer, pool, nn.Linear(16, 4))
    return classifier(path, documents(1500, signal=0.5), model), cycle(4, 3e-2)


@sound
def batch_trimmed_to_its_longest_text(path):
    "A model cuts each batch to its longest text and masks the padding, so no item depends on another."

    class Trimming(Bag):
        def forward(self, ids):
            ids = ids[:, : int((ids > 0).sum(1).max())]
            real = (ids > 0)[..., None]
            return self.head((self.embed(ids) * real).sum(1) / real.sum(1))

    def pad(ids):
        return ids * (torch.arange(40) < (6 + 34 * torch.rand(len(ids), 1) ** 6))

    return classifier(path, documents(length=40, signal=0.5).inputs(pad), Trimming()), cycle(4, 3e-2)


@sound
def words_dropped_only_in_training(path):
    "A text model swaps words for the unknown one and calls `F.dropout`, both only in training mode."

    class Forgetful(Bag):
        def forward(self, ids):
            if self.training:
                ids = ids.masked_fill(torch.rand(ids.shape) < 0.2, 1)
            return self.head(F.dropout(self.embed(ids).mean(1), 0.3, self.training))

    return classifier(path, documents(), Forgetful()), cycle(5, 3e-2)


@sound
def future_hidden_by_a_finite_number(path):
    "Hand-written attention hides later letters with a score of -10,000 and not with minus infinity."
    model = OwnAttention(lambda scores: scores.masked_fill(hide_future(scores.shape[-1]), -1e4))
    return classifier(path, next_letters(3000, 12), model), cycle(4, 2e-2)


@sound
def padded_both_sides_then_trimmed(path):
    "A next-letter convolution pads both sides and trims the end, which makes it causal."
    return classifier(path, next_letters(), letter_convolution(slice(-2))), cycle(4, 2e-2)


@sound
def texts_batched_by_length(path):
    "fastai's text loader groups texts by length, and a high `min_freq` turns the rarer words into `xxunk`."
    dls = text_dls(path, *messages(350), min_freq=10)
    return classifier(path, dls, Bag(2, len(dls.vocab[0]))), cycle(3, 8e-2)


@sound
def every_step_clipped_under_adam(path):
    "Gradients are clipped to a tiny norm at every step, which Adam's own scaling undoes."
    return classifier(path, waves(1200), Recurrent(4), cbs=GradientClip(0.05)), cycle(5, 4e-2)
