"""Times a step under ZeRO 2, with rankone's Muon and with DeepSpeed's own, in turns.

torchrun --standalone --nproc-per-node 2 tests/deepspeed/benchmark.py
"""

import argparse
import logging
import statistics

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.muon import original_muon
from torch import nn

import rankone
from rankone._tools.devices import clock

BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]  # of ViT-B/16


class Matrices(nn.Module):
    """Its loss gives fixed random gradients at almost no cost."""

    def __init__(self, blocks):
        super().__init__()
        torch.manual_seed(0)
        self.matrices = nn.ParameterList(0.02 * torch.randn(shape) for shape in BLOCK * blocks)
        self.gradients = [torch.randn_like(matrix) for matrix in self.matrices]

    def forward(self):
        pairs = zip(self.matrices, self.gradients, strict=True)
        return sum(torch.dot(matrix.flatten(), each.flatten()) for matrix, each in pairs)


def engine_of(blocks, make=None):
    model = Matrices(blocks)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
    }
    if make is None:
        config["optimizer"] = {"type": "Muon", "params": {"lr": 0.02, "weight_decay": 0.0}}
        return deepspeed.initialize(model=model, config=config)[0]
    optimizer = make([{"params": list(model.parameters()), "rule": "muon"}], lr=0.02)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def seconds_of_a_step(engine):
    """With backward, since that is where DeepSpeed runs its Newton-Schulz."""
    loss = engine()
    dist.barrier()
    start = clock(loss.device)
    engine.backward(loss)
    engine.step()
    dist.barrier()
    return clock(loss.device) - start


def update_of(engine, first):
    return torch.cat([matrix.detach().flatten() for matrix in engine.module.matrices]) - first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It only serves inference.
    deepspeed.init_distributed("gloo")

    def muon(**settings):
        return lambda groups, lr: rankone.Muon(groups, lr=lr, weight_decay=0.0, **settings)

    engines = {
        "DeepSpeed's Muon": engine_of(args.blocks),
        "rankone.Muon, ns_dtype=torch.float32": engine_of(
            args.blocks, muon(ns_dtype=torch.float32)
        ),
        "rankone.Muon": engine_of(args.blocks, muon()),
        "torch.optim.SGD, for ZeRO's own share": engine_of(args.blocks, torch.optim.SGD),
    }
    first = update_of(engines["rankone.Muon"], 0)
    rounds = [list(map(seconds_of_a_step, engines.values())) for _ in range(args.repeats + 1)]
    times = list(zip(*rounds[1:], strict=True))
    theirs = update_of(engines["DeepSpeed's Muon"], first)
    if dist.get_rank() == 0:
        dtype = original_muon.ns_compute_dtype("gram")
        print(f"DeepSpeed {deepspeed.__version__} iterates in {dtype}")
        for (name, engine), own in zip(engines.items(), times, strict=True):
            median, gap = statistics.median(own), (update_of(engine, first) - theirs).norm()
            print(
                f"{name:38} {median:5.2f} s ({min(own):.2f} to {max(own):.2f}), "
                f"{statistics.median(times[0]) / median:.2f}x, "
                f"update within {gap / theirs.norm():.0e} of DeepSpeed's"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
