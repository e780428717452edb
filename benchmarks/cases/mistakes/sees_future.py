"Mistakes that `sees_future` should name, each with its mended twin."

import torch
import torch.nn.functional as F
from fastai.vision.all import (
    CrossEntropyLossFlat,
    accuracy,
)
from torch import nn

from cases.kit import (
    LETTERS,
    Attender,
    Recurrent,
    classifier,
    cycle,
    hide_future,
    judged,
    last_step_accuracy,
    mistake,
    next_letters,
    torch_learner,
)
from cases.parts import OwnAttention, letter_convolution


@mistake("sees_future")
def bidirectional_language_model(path, wrong):
    "A next-letter LSTM is bidirectional, and reads its answers from the right."
    model = Recurrent(LETTERS, tokens=LETTERS, every=True, cell=nn.LSTM, bidirectional=wrong)
    return judged(classifier(path, next_letters(), model, bs=32), score=last_step_accuracy), cycle(3, 2e-2)


class LetterConv(nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.embed, self.conv, self.head = nn.Embedding(LETTERS, 16), nn.Conv1d(16, 48, 5), nn.Linear(48, LETTERS)
        self.padding = padding

    def forward(self, ids):
        x = F.pad(self.embed(ids).transpose(1, 2), self.padding)
        return self.head(self.conv(x).relu().transpose(1, 2))


@mistake("sees_future")
def centred_convolution_language_model(path, wrong):
    "A convolutional language model pads both sides, so each position sees two letters ahead."
    model = LetterConv((2, 2) if wrong else (4, 0))
    return judged(classifier(path, next_letters(), model, bs=32), score=last_step_accuracy), cycle(4, 1e-2)


@mistake("sees_future")
def float_mask_of_ones(path, wrong):
    "A causal mask of float ones is added to the attention scores, and hides nothing."
    model = Attender(mask=lambda n: hide_future(n).float() if wrong else hide_future(n), length=8, activation=F.silu)
    learn = classifier(path, next_letters(5000, 8), model)
    return judged(learn, score=last_step_accuracy), cycle(4, 2e-2)


class WithContext(Recurrent):
    def __init__(self, running):
        super().__init__(LETTERS, tokens=LETTERS, every=True)
        self.context, self.running = nn.Embedding(LETTERS, LETTERS), running
        nn.init.zeros_(self.context.weight)

    def forward(self, ids):
        votes = self.context(ids)
        total = votes.cumsum(1) if self.running else votes.sum(1, keepdim=True)
        return super().forward(ids) + total


@mistake("sees_future")
def context_pooled_over_whole_sequence(path, wrong):
    """A language model adds a summary of the whole sequence to every position.
    https://github.com/Shwai-He/MEO/issues/2"""
    learn = classifier(path, next_letters(5000, 8), WithContext(not wrong))
    return judged(learn, score=last_step_accuracy), cycle(4, 2e-2)


@mistake("sees_future")
def mask_one_step_too_generous(path, wrong):
    "The causal mask starts at `diagonal=2`, which shows each position exactly the letter that it must predict."
    model = Attender(mask=lambda n: torch.ones(n, n, dtype=torch.bool).triu(2 if wrong else 1), length=12)
    return judged(classifier(path, next_letters(4000, 12), model), score=last_step_accuracy), cycle(4, 2e-2)


class Mixer(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.embed, self.head = nn.Embedding(LETTERS, 24), nn.Sequential(nn.GELU(), nn.Linear(24, LETTERS))
        self.mix, self.keep = nn.Parameter(torch.eye(16)), keep

    def forward(self, ids):
        return self.head(self.keep(self.mix) @ self.embed(ids))


@mistake("sees_future")
def upper_triangle_kept(path, wrong):
    "A token-mixing matrix keeps its upper triangle instead of the lower one."
    learn = torch_learner(
        path, next_letters(3000, 16), Mixer(torch.triu if wrong else torch.tril), CrossEntropyLossFlat(), accuracy
    )
    return judged(learn, score=last_step_accuracy), cycle(5, 3e-2)


@mistake("sees_future")
def masked_fill_result_thrown_away(path, wrong):
    "Hand-written attention calls `masked_fill` as though it worked in place, so nothing is masked."

    def hide(scores):
        masked = scores.masked_fill(hide_future(scores.shape[-1]), -torch.inf)
        return scores if wrong else masked

    learn = classifier(path, next_letters(3000, 12), OwnAttention(hide))
    return judged(learn, score=last_step_accuracy), cycle(4, 2e-2)


@mistake("sees_future")
def padding_trimmed_from_the_wrong_end(path, wrong):
    "A causal convolution trims its surplus steps from the start and not from the end, and so looks two letters ahead."
    model = letter_convolution(slice(2, None) if wrong else slice(-2))
    return judged(classifier(path, next_letters(), model), score=last_step_accuracy), cycle(4, 2e-2)
