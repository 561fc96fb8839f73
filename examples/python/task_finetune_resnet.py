"""A task file: an ImageNet ResNet-18 learns Fashion-MNIST, from task_small_cnn.py's data.

rankone compare examples/python/task_finetune_resnet.py --preset finetune --steps 100 --quick
"""

import task_small_cnn as fashion
import timm

val_data, loss, metrics = fashion.val_data, fashion.loss, fashion.metrics


def model():
    return timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=10)


def train_data():
    return fashion.train_data(batch_size=32)
