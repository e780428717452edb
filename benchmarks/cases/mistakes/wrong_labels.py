"Mistakes that `wrong_labels` should name, each with its mended twin."

import torch

from cases.kit import classifier, clusters, cycle, dense, mistake


@mistake("wrong_labels")
def labels_entered_at_random(path, wrong):
    "A fifth of the training labels are another class's."
    data = clusters(3000, flip_y=0)
    shifts = torch.randint(1, 4, data.yt.shape) * (torch.rand(len(data.yt)) < 0.2)
    return classifier(path, data._replace(yt=(data.yt + shifts * wrong) % 4), dense(20, 64, 32, 4)), cycle(6, 1e-2)
