"""A Qwen3 language model."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import nn
from transformers import Qwen3Config, Qwen3ForCausalLM

from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.settings import LanguageSettings
from rankone.recipes.data.order import Indices
from rankone.recipes.data.tokens import load_corpus
from rankone.recipes.tasks.base import Batch, BuiltInTask, DataInfo

# A short run still samples from this much of a corpus, not only from its opening pages.
_MIN_CORPUS_TOKENS = 1 << 24
_VALIDATION_STRETCHES = 16


class LanguageModel(nn.Module):
    """Qwen3 with a tied head and, where asked, learned positions beside its rotary ones."""

    def __init__(self, settings: LanguageSettings, vocabulary: int) -> None:
        super().__init__()
        config = Qwen3Config(
            vocab_size=vocabulary,
            hidden_size=settings.width,
            intermediate_size=settings.ffn_width,
            num_hidden_layers=settings.layers,
            num_attention_heads=settings.heads,
            num_key_value_heads=settings.heads,
            head_dim=settings.width // settings.heads,
            max_position_embeddings=settings.context,
            tie_word_embeddings=True,
            use_cache=False,
        )
        self.qwen = Qwen3ForCausalLM(config)
        self.position_embedding = None
        if settings.learned_positions:
            self.position_embedding = nn.Embedding(settings.context, settings.width)
            nn.init.normal_(self.position_embedding.weight, std=config.initializer_range)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        embedded = self.qwen.get_input_embeddings()(tokens)
        if self.position_embedding is not None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
            embedded = embedded + self.position_embedding(positions)
        logits: torch.Tensor = self.qwen(inputs_embeds=embedded).logits
        return logits


class LanguageTask(BuiltInTask):
    """A sample is a window of `context` tokens, whose targets are the tokens that follow each."""

    reports_accuracy = False

    def __init__(self, settings: LanguageSettings, cache: Path) -> None:
        self._settings = settings
        self._corpus = corpus = load_corpus(settings, _tokens_to_read(settings), cache)
        windows = (len(corpus.tokens) - 1) // settings.context
        if windows < 2:
            raise RecipeError(
                f"{corpus.name}: too short: {len(corpus.tokens):,} tokens, but a training and a "
                f"validation window at context={settings.context} take {2 * settings.context + 1:,}"
            )
        held_out = min(round(windows * settings.val_fraction), settings.eval_samples or windows)
        self._train, self._val = _split_windows(windows, min(max(1, held_out), windows - 1))
        unit = "bytes" if settings.tokenizer == "bytes" else f"tokens of {settings.tokenizer}"
        self.data = DataInfo(
            description=f"{corpus.name}, {len(corpus.tokens):,} {unit}",
            train_size=len(self._train),
            val_size=len(self._val),
            fingerprint=hashlib.sha256(corpus.tokens.data).hexdigest(),
            notes=corpus.notes,
        )

    def build_model(self) -> nn.Module:
        vocabulary = max(self._corpus.vocabulary, self._settings.min_vocabulary)
        return LanguageModel(self._settings, vocabulary)

    def train_batch(self, indices: Indices) -> Batch:
        return self._windows(self._train[indices])

    def val_batch(self, indices: Indices) -> Batch:
        return self._windows(self._val[indices])

    def _windows(self, windows: Indices) -> Batch:
        context = self._settings.context
        positions = windows[:, None] * context + np.arange(context + 1)
        tokens = torch.from_numpy(np.asarray(self._corpus.tokens[positions], dtype=np.int64))
        return tokens[:, :-1], tokens[:, 1:]


def _tokens_to_read(settings: LanguageSettings) -> int | None:
    """Enough that the run sees no window twice. A run counted in epochs reads everything."""
    if settings.corpus_tokens or not settings.steps:
        return settings.corpus_tokens
    trained = settings.steps * settings.batch_size
    held_out = int(trained * settings.val_fraction / (1 - settings.val_fraction)) + 1
    windows = trained + min(held_out, settings.eval_samples or held_out)
    return max(windows * settings.context + 1, _MIN_CORPUS_TOKENS)


def _split_windows(windows: int, held_out: int) -> tuple[Indices, Indices]:
    """Holds out a few long stretches: they span the corpus, yet rarely border on training text."""
    stretches = min(_VALIDATION_STRETCHES, held_out)
    is_val = np.zeros(windows, dtype=bool)
    for part, share in zip(
        np.array_split(is_val, stretches), np.array_split(range(held_out), stretches), strict=True
    ):
        part[-len(share) :] = True
    return np.flatnonzero(~is_val), np.flatnonzero(is_val)
