"""A task file: a pretrained MiniLM learns which standard package a docstring comes from.

rankone compare examples/python/task_finetune_encoder.py --preset finetune --steps 100 --quick
"""

import ast
import sysconfig
from pathlib import Path

from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest")


def docstrings(package):
    for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                yield text


# Slow loading goes at the top, which runs once for all the runs.
LABELS = {text: label for label, name in enumerate(PACKAGES) for text in docstrings(name)}
TRAIN, VAL = random_split(list(LABELS.items()), [0.85, 0.15])
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def collate(samples):
    texts, labels = zip(*samples, strict=True)
    batch = tokenizer(list(texts), padding=True, truncation=True, max_length=16)
    batch["labels"] = list(labels)
    return batch.convert_to_tensors("pt")


def model():
    return AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(PACKAGES))


def train_data():
    return DataLoader(TRAIN, batch_size=16, shuffle=True, collate_fn=collate)


def val_data():
    return DataLoader(VAL, batch_size=32, collate_fn=collate)


def loss(model, batch):
    return model(**batch).loss


def metrics(model, batch):
    return {"accuracy": (model(**batch).logits.argmax(-1) == batch["labels"]).float().mean()}
