"""A frozen weight that no step could update is accepted, and refused once it has a gradient."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import rankone


class Quantized(torch.Tensor):
    """As torchao's weights: it looks like floats, and has no storage and few operators."""

    @staticmethod
    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.detach.default:
            raise NotImplementedError(f"Quantized has no {op}")
        return cls(op(*tree_map_only(cls, lambda tensor: tensor.codes, args)))


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


ODD = {
    "float8": lambda: frozen(torch.ones(4, 4).to(torch.float8_e4m3fn)),
    "int8": lambda: frozen(torch.ones(4, 4, dtype=torch.int8)),
    "subclass": lambda: frozen(Quantized(torch.ones(4, 4, dtype=torch.int8))),
    "expanded": lambda: frozen(torch.ones(4).expand(4, 4)),
    "inference": torch.inference_mode()(lambda: frozen(torch.ones(4, 4))),
}


def build(name, kind):
    model = nn.ModuleDict({"q_proj": nn.Linear(4, 4), "k_proj": nn.Linear(4, 4)})
    model.q_proj.weight = ODD[kind]()
    optimizer = getattr(rankone, name)(model)
    model.k_proj(torch.ones(4)).sum().backward()
    return model, optimizer


@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("name", ["Muon", "OAM", "Lion"])
def test_it_is_left_alone(name, kind):
    model, optimizer = build(name, kind)
    before = model.k_proj.weight.clone()
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    assert "q_proj.weight" in [entry.name for entry in optimizer.routing()]
    assert not optimizer.state.get(model.q_proj.weight)
    assert (model.k_proj.weight < before).all()


@pytest.mark.parametrize("kind", ["float8", "expanded", "inference"])
def test_with_a_gradient_it_is_refused(kind):
    model, optimizer = build("Muon", kind)
    before = model.k_proj.weight.clone()
    model.q_proj.weight.grad = torch.ones(4, 4).to(model.q_proj.weight.dtype)
    with pytest.raises((TypeError, ValueError), match=r"q_proj\.weight"):
        optimizer.step()
    assert torch.equal(model.k_proj.weight, before)
