"""Each trainer is given `MuonAdamW` by the line in docs/integrations.md, and nothing else.

Each test checks the routes, which weights move, and that a resumed run equals an unbroken one.
"""

import copy
import functools
import shutil
import sys

import datasets
import gymnasium
import lightning
import numpy as np
import peft
import pytest
import skorch
import stable_baselines3
import timm
import tokenizers
import torch
import transformers
import trl
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import nn

import rankone
from optim_cases import Net, assert_same_weights, randn, route_of, rules, run

pytestmark = pytest.mark.filterwarnings("error:rankone")
QUIET = {
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
    "per_device_train_batch_size": 2,
}
SIX_STEPS = {"max_steps": 6, "save_steps": 3, "learning_rate": 1e-3, "weight_decay": 0.1, **QUIET}


def with_rule(optimizer, rule):
    return {name for name, own in rules(optimizer).items() if own == rule}


def moved(model, before):
    return {name for name, p in model.named_parameters() if not torch.equal(p, before[name])}


def snapshot(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=40, num_hidden_layers=1, **sizes)
    )


def trained_and_resumed(make, folder):
    whole = make()
    before = snapshot(whole.model)
    whole.train()
    shutil.rmtree(folder / "checkpoint-6")
    resumed = make()
    resumed.train(resume_from_checkpoint=True)
    assert_same_weights(resumed.model, whole.model)
    return resumed.optimizer.optimizer, moved(whole.model, before)


@pytest.mark.parametrize("model", [lambda: {"model": llama()}, lambda: {"model_init": llama}])
def test_hugging_face_trainer(model, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(40).unfold(0, 8, 2)]
    arguments = transformers.TrainingArguments(tmp_path, warmup_steps=2, **SIX_STEPS)

    def make():
        optimizer = (rankone.MuonAdamW, {"lr": arguments.learning_rate})
        return transformers.Trainer(
            args=arguments, train_dataset=rows, optimizer_cls_and_kwargs=optimizer, **model()
        )

    optimizer, changed = trained_and_resumed(make, tmp_path)
    names = set(snapshot(llama()))
    assert with_rule(optimizer, "muon") == {name for name in names if "_proj" in name}
    assert changed == names
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]


def test_trls_sft_trainer_with_adapters_that_it_adds_itself(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(40)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="2", pad_token="0"
    )
    rows = datasets.Dataset.from_dict({"input_ids": torch.arange(3, 40).unfold(0, 8, 2).tolist()})
    arguments = trl.SFTConfig(str(tmp_path), bf16=False, **SIX_STEPS)

    def make():
        return trl.SFTTrainer(
            llama(),
            arguments,
            train_dataset=rows,
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]),
            optimizer_cls_and_kwargs=(rankone.MuonAdamW, {"lr": arguments.learning_rate}),
        )

    optimizer, changed = trained_and_resumed(make, tmp_path)
    assert len(changed) == len(with_rule(optimizer, "muon")) == len(optimizer.routing()) == 4
    assert all("lora_" in name for name in changed)
    assert list(optimizer.rates()) == ["muon/lora"]


class Tokens(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net.loss()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(2))


CONFIGURATION = """
optimizer:
  class_path: rankone.MuonAdamW
  init_args: {lr: 0.002, betas: [0.9, 0.95], momentum: 0.9}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.CosineAnnealingLR
  init_args: {T_max: 4}
trainer: {accelerator: cpu, enable_progress_bar: false, enable_model_summary: false}
"""


def test_lightning_cli_from_a_yaml_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "config.yaml").write_text(CONFIGURATION)

    def fit(epochs, *more):
        return LightningCLI(
            Tokens, args=["fit", "-c", "config.yaml", f"--trainer.max_epochs={epochs}", *more]
        )

    whole, half = fit(4), fit(2).trainer.checkpoint_callback.best_model_path
    resumed = fit(4, f"--ckpt_path={half}")
    assert_same_weights(resumed.model, whole.model)
    (optimizer,) = resumed.trainer.optimizers
    assert rules(optimizer) == rules(rankone.Muon(Net()))
    assert optimizer.param_groups[0]["momentum"] == 0.9
    assert moved(whole.model.net, snapshot(Net())) == set(snapshot(Net()))


def test_timms_factory_with_layer_decay():
    from timm.optim import OptimInfo
    from timm.optim._optim_factory import default_registry

    default_registry.register(OptimInfo("muonadamw", rankone.MuonAdamW, has_betas=True))

    def start():
        torch.manual_seed(0)
        model = timm.models.VisionTransformer(
            8, 4, embed_dim=8, depth=2, num_heads=2, num_classes=3
        )
        optimizer = create_optimizer_v2(
            model, "muonadamw", lr=1e-3, weight_decay=0.05, layer_decay=0.5
        )
        return model, optimizer, CosineLRScheduler(optimizer, 6, warmup_t=1, warmup_prefix=True)

    def train(model, optimizer, scheduler, steps):
        for step in steps:
            scheduler.step(step)
            run(optimizer, model.parameters(), [step])

    whole, resumed = start(), start()
    model, optimizer, _ = whole
    before = snapshot(model)
    train(*whole, range(2))
    assert rules(optimizer) == rules(rankone.Muon(model))
    rates = {
        kind: {rate for name, rate in optimizer.rates().items() if kind in name}
        for kind in ("muon", "adamw")
    }
    assert sorted(rates["muon"]) == pytest.approx(
        [10 * rate for rate in sorted(rates["adamw"])[:-1]]
    )
    for saved, fresh in zip(whole[:2], resumed[:2], strict=True):
        fresh.load_state_dict(copy.deepcopy(saved.state_dict()))
    for each in (whole, resumed):
        train(*each, range(2, 4))
    assert_same_weights(resumed[0], model)
    assert moved(model, before) == set(before)


def test_stable_baselines3(tmp_path):
    def learn(agent):
        agent.set_env(gymnasium.make("CartPole-v1"))
        agent.set_random_seed(1)
        return agent.learn(64).policy

    keywords = {"optimizer_class": rankone.MuonAdamW}
    agent = stable_baselines3.PPO(
        "MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=2, policy_kwargs=keywords, seed=0
    )
    before = snapshot(agent.policy)
    agent.learn(64).save(tmp_path / "agent")
    hidden = {
        name for name in before if name.startswith("mlp_extractor") and name.endswith("weight")
    }
    assert with_rule(agent.policy.optimizer, "muon") == hidden
    assert moved(agent.policy, before) == set(before)
    assert_same_weights(learn(stable_baselines3.PPO.load(tmp_path / "agent")), learn(agent))


def digits_network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)
    )


def test_skorch(tmp_path):
    images, labels = load_digits(return_X_y=True)
    images = images.astype(np.float32) / 16

    def make():
        return skorch.NeuralNetClassifier(
            digits_network(),
            criterion=nn.CrossEntropyLoss,
            optimizer=rankone.MuonAdamW,
            lr=3e-3,
            max_epochs=8,
            verbose=0,
        ).initialize()

    net, resumed = make(), make()
    files = {f"f_{part}": tmp_path / part for part in ("params", "optimizer")}
    net.fit(images, labels).save_params(**files)
    resumed.load_params(**files)
    assert with_rule(net.optimizer_, "muon") == {"0.weight", "2.weight"}
    for each in (net, resumed):
        each.partial_fit(images, labels)
    assert_same_weights(resumed.module_, net.module_)
    assert net.history[-1, "valid_acc"] > 0.85
    assert net.set_params(optimizer__matrix_lr=0.005).optimizer_.rates()["muon"] == pytest.approx(
        0.005
    )


def test_fastai_with_a_frozen_body_and_sliced_rates(tmp_path, monkeypatch):
    # torch 2.16 has no jit.script, which fastai imports for activations that this model lacks.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from fastai.callback.schedule import Learner
    from fastai.data.core import DataLoaders
    from fastai.optimizer import OptimWrapper

    samples = [(row, row[:10].argmax()) for row in randn((32, 64))]
    loaders = DataLoaders.from_dsets(samples, samples, bs=8, shuffle=False, device="cpu")

    def make():
        return Learner(
            loaders,
            digits_network(),
            nn.CrossEntropyLoss(),
            opt_func=functools.partial(OptimWrapper, opt=rankone.MuonAdamW),
            splitter=lambda model: [list(model[:2].parameters()), list(model[2:].parameters())],
            path=tmp_path,
        )

    learner, resumed = make(), make()
    before = snapshot(learner.model)
    learner.freeze()
    learner.fit_one_cycle(1, 1e-3)
    assert moved(learner.model, before) == {"2.weight", "2.bias", "4.weight", "4.bias"}
    optimizer = learner.opt.opt
    assert [route_of(optimizer, layer.weight).rule for layer in learner.model[::2]] == [
        "muon",
        "muon",
        "adamw",
    ]

    learner.unfreeze()
    learner.fit(1, slice(1e-5, 1e-3))
    assert optimizer.rates() == pytest.approx(
        {"muon": 1e-4, "adamw": 1e-5, "muon/1": 1e-2, "adamw/1": 1e-3}
    )
    assert moved(learner.model, before) == set(before)
    learner.save("half")
    resumed.load("half")
    for each in (learner, resumed):
        each.fit(1, slice(1e-5, 1e-3))
    assert_same_weights(resumed.model, learner.model)
