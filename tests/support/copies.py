"""The ways in which people copy a model."""

import io

import torch


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
