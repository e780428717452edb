"Mistakes that `frozen_untrained` should name, each with its mended twin."

import pandas as pd
from fastai.tabular.all import tabular_learner
from fastai.text.all import AWD_LSTM, awd_lstm_clas_config, text_classifier_learner
from fastai.vision.all import accuracy, error_rate, vision_learner
from sklearn import datasets
from torch import nn

from cases.kit import (
    Bag,
    Recurrent,
    classifier,
    conv,
    conv_body,
    convnet,
    cycle,
    documents,
    garment_bytes,
    garments,
    image_dls,
    messages,
    mistake,
    pooled_convnet,
    pretrain,
    table_dls,
    text_dls,
    waves,
)
from cases.parts import letter_model


def home_made_arch(pretrained=False, **kwargs):
    return nn.Sequential(*conv_body(), conv(32, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


@mistake("frozen_untrained")
def vision_learner_freezes_own_arch(path, wrong):
    "`vision_learner` takes a home-made architecture for a pretrained one, and freezes it."
    x, y = garment_bytes(900)
    dls = image_dls(path, x, y.tolist())
    learn = vision_learner(dls, home_made_arch, pretrained=wrong, normalize=False, lin_ftrs=[64], ps=0.1)
    learn.metrics = error_rate
    return learn, cycle(3, 2e-2)


@mistake("frozen_untrained")
def word_vectors_frozen_not_loaded(path, wrong):
    "An embedding is frozen to protect word vectors that were never copied into it."
    data, model = documents(), Bag()
    if not wrong:
        model.embed.load_state_dict(pretrain(Bag(), *documents()[:2], epochs=3, lr=3e-2).embed.state_dict())
    model.embed.weight.requires_grad = False
    return classifier(path, data, model), cycle(5, 3e-2)


@mistake("frozen_untrained")
def checkpoint_keys_do_not_match(path, wrong):
    "`strict=False` hides that no key of the checkpoint matches, and the body is then frozen."
    trained = pretrain(pooled_convnet(), *garments()[:2], lr=1e-2)
    checkpoint = {f"module.{key}" if wrong else key: value for key, value in trained[0].state_dict().items()}
    model = pooled_convnet()
    model[0].load_state_dict(checkpoint, strict=False)
    model[0].requires_grad_(False)
    return classifier(path, garments(), model), cycle(3, 2e-2)


@mistake("frozen_untrained")
def language_model_frozen_from_scratch(path, wrong):
    "`freeze()` is copied from the transfer recipe into a language model that starts from scratch."
    learn = letter_model(path, metrics=accuracy)
    if wrong:
        learn.freeze()
    return learn, cycle(3, 3e-2)


@mistake("frozen_untrained")
def name_filter_freezes_new_head(path, wrong):
    "A loop that should freeze all but the new head spares only its bias."
    model = pretrain(convnet(6), *garments(2000, range(6))[:2])
    model[1][1] = nn.Linear(512, 10)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.startswith("1.1.b" if wrong else "1.1.")
    return classifier(path, garments(), model), cycle(4, 1e-2)


@mistake("frozen_untrained")
def freeze_to_on_untrained_encoder(path, wrong):
    "Gradual unfreezing starts on a text classifier whose encoder was never loaded."
    config = awd_lstm_clas_config | {"emb_sz": 16, "n_hid": 32, "n_layers": 2}
    dls = text_dls(path, *messages(800, classes=4))
    learn = text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False, drop_mult=0.2, metrics=accuracy)
    if wrong:
        learn.freeze_to(-2)
    return learn, cycle(3, 2e-2)


@mistake("frozen_untrained")
def checkpoint_read_but_never_applied(path, wrong):
    "A checkpoint is read but `load_state_dict` is never called, so the frozen recurrent encoder is random."
    source = waves(1200)
    checkpoint = pretrain(Recurrent(4, width=16), source.xt, source.yt, epochs=5, lr=3e-2).state_dict()
    model = Recurrent(4, width=16)
    if not wrong:
        model.load_state_dict(checkpoint)
    model.head = nn.Linear(16, 4)
    model.rnn.requires_grad_(False)
    return classifier(path, waves(1200), model), cycle(4, 3e-2)


@mistake("frozen_untrained")
def transfer_recipe_on_a_new_tabular_model(path, wrong):
    "The `freeze()` of a transfer-learning recipe is kept for a tabular model that was never trained."

    def last_layer_apart(model):
        body = nn.ModuleList([model.embeds, model.bn_cont, model.layers[:-1]])
        return [list(body.parameters()), list(model.layers[-1].parameters())]

    x, y = datasets.load_digits(return_X_y=True)
    df = pd.DataFrame(x).add_prefix("pixel_").assign(digit=y.astype(str)).sample(frac=1).reset_index(drop=True)
    learn = tabular_learner(table_dls(path, df, "digit"), [32, 16], metrics=accuracy, splitter=last_layer_apart)
    if wrong:
        learn.freeze()
    return learn, cycle(3, 2e-2)
