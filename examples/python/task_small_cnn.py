"""A task file: a small convolutional network, from scratch, on Debian's dataset-fashion-mnist.

rankone compare examples/python/task_small_cnn.py --quick
"""

import gzip
from pathlib import Path

import torch
from torch import nn

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(name, header):
    content = bytearray(gzip.decompress((FOLDER / f"{name}-ubyte.gz").read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header)


def split(name):
    images = read(f"{name}-images-idx3", header=16).view(-1, 1, 28, 28)
    return images, read(f"{name}-labels-idx1", header=8).long()


TRAINING, VALIDATION = split("train"), split("t10k")


def batch_of(data, indices):
    images, labels = data
    return (images[indices] / 255 - 0.29) / 0.35, labels[indices]


def train_data(batch_size=64):
    return (batch_of(TRAINING, indices) for indices in torch.randperm(60_000).split(batch_size))


def val_data():
    return [batch_of(VALIDATION, indices) for indices in torch.arange(2000).split(100)]


def model():
    layers = []
    for inputs, outputs, stride in ((1, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def loss(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def metrics(model, batch):
    images, labels = batch
    return {"accuracy": (model(images).argmax(dim=1) == labels).float().mean()}
