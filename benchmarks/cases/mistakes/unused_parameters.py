"Mistakes that `unused_parameters` should name, each with its mended twin."

import torch

from cases.kit import Apply, Recurrent, classifier, cycle, dense, digits, mistake, waves


@mistake("unused_parameters")
def recurrent_states_detached_before_the_head(path, wrong):
    "The RNN's outputs are detached, and not its carried state, so only the head gets gradients."

    class Detaching(Recurrent):
        def forward(self, x):
            states, _ = self.rnn(x)
            return self.head((states.detach() if wrong else states)[:, -1])

    return classifier(path, waves(1500), Detaching(4)), cycle(4, 2e-2)


@mistake("unused_parameters")
def first_layer_detached(path, wrong):
    "The first layer's output is detached, so that layer never learns."
    model = dense(64, 16, 64, 10)
    model.insert(2, Apply(torch.detach if wrong else torch.clone))
    return classifier(path, digits(), model, bs=32), cycle(4, 3e-3)
