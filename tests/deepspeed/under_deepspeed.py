"""Trains one model under the real DeepSpeed, and a twin of it as one process."""

import contextlib
import functools
import logging
import os

import torch
import torch.distributed as dist
from torch import nn

from optim_cases import Net, build, randn

BATCH = 24


@functools.cache
def library():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, DS_ACCELERATOR="cpu")
    os.environ.update(LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed

    # Its shared-memory all-reduce serves inference, and takes minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.init_distributed("gloo")
    return deepspeed


class Model(Net):
    """Sizes that no number of ranks divides, and a convolution."""

    def __init__(self, frozen=()):
        nn.Module.__init__(self)
        self.embed = nn.Embedding(11, 7)
        self.q_proj = nn.Linear(7, 7, bias=False)
        self.qkv = nn.Linear(7, 21, bias=False)
        self.conv = nn.Conv1d(21, 21, 1)
        self.up = nn.Linear(21, 7)
        self.norm = nn.LayerNorm(7)
        self.head = nn.Linear(7, 11, bias=False)
        with gathered(self, modifier_rank=0), torch.no_grad():
            for seed, (name, param) in enumerate(self.named_parameters()):
                param.copy_((0.3 * randn(param.shape, seed)).bfloat16())
                param.requires_grad_(name not in frozen)

    def forward(self, tokens, scale=1.0):
        hidden = self.conv(self.qkv(self.q_proj(self.embed(tokens))).tanh().unsqueeze(-1))
        logits = self.head(self.norm(self.up(hidden.squeeze(-1).tanh())))
        return scale * nn.functional.cross_entropy(logits.float(), (tokens * 3 + 1) % 11)


def gathered(model, **how):
    params = [param for param in model.parameters() if hasattr(param, "ds_id")]
    return library().zero.GatheredParameters(params, **how) if params else contextlib.nullcontext()


def weights_of(model):
    with gathered(model):
        return [param.detach().float().clone() for param in model.parameters()]


def config_of(stage, zero=None, **more):
    accumulated = more.get("gradient_accumulation_steps", 1)
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": BATCH // dist.get_world_size() // accumulated,
        "zero_optimization": {"stage": stage, **buckets, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0.0,
        **more,
    }


def in_groups(model):
    """As Trainer has them, and one that DeepSpeed removes."""
    named = list(model.named_parameters())
    is_plain = [("bias" in name or "norm" in name) for name, _ in named]
    return [
        {"params": [p for (_, p), plain in zip(named, is_plain, strict=True) if not plain]},
        {"params": []},
        {
            "params": [p for (_, p), plain in zip(named, is_plain, strict=True) if plain],
            "weight_decay": 0.0,
        },
    ]


def optimizer_of(name, params):
    return build(name, params, weight_decay=0.1)


def start(make, config, frozen=(), is_callable=False, is_cut_from_the_start=False):
    """`make` takes the groups."""
    deepspeed = library()
    cutting = deepspeed.zero.Init(config_dict_or_path=config, enabled=is_cut_from_the_start)
    with cutting:
        model = Model(frozen)
    groups = in_groups(model)
    how = {"optimizer": make, "model_parameters": groups} if is_callable else {}
    engine, *_ = deepspeed.initialize(
        model=model, config=config, **(how or {"optimizer": make(groups)})
    )
    return engine


def tokens_of(step):
    return torch.randint(11, (BATCH,), generator=torch.Generator().manual_seed(step))


def train(engine, steps, scale=1.0):
    for step in steps:
        own = tokens_of(step).chunk(dist.get_world_size())[dist.get_rank()]
        for tokens in own.chunk(engine.gradient_accumulation_steps()):
            engine.backward(engine(tokens, scale))
            engine.step()
    return weights_of(engine.module)


def train_alone(make, steps, frozen=(), clip=None, schedule=None):
    model = Model(frozen)
    optimizer = make(in_groups(model))
    scheduler = schedule and schedule(optimizer)
    for step in steps:
        optimizer.zero_grad()
        model(tokens_of(step)).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights_of(model)


def distance(ours, theirs):
    """The largest error of a weight's update, relative to that update."""
    ratios = []
    for one, other, first in zip(ours, theirs, weights_of(Model()), strict=True):
        error, size = (one - other).norm(), (other - first).norm()
        ratios.append(error / size if error != 0 else error)
    assert not torch.equal(theirs[1], weights_of(Model())[1])
    return torch.stack(ratios).max().item()
