"""Finds what each weight does by following tensors through ATen's operators.

It reads no layer's name or class, and shares no code with the router.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from census.meta import MetaMode, aten, tensors_in

# The positions of the two factors.
PRODUCTS = {aten.mm: (0, 1), aten.bmm: (0, 1), aten.addmm: (1, 2), aten.baddbmm: (1, 2)}
PRODUCTS |= {aten.convolution: (0, 1), aten._grouped_mm: (0, 1)}
NORMS = {aten.native_layer_norm, aten.native_batch_norm, aten.native_group_norm, aten.rsqrt}
NORMS |= {aten._native_batch_norm_legit_no_training, aten._fused_rms_norm}
SOFTMAXES = {aten._softmax, aten._safe_softmax}
CUTS = {aten.split, aten.split_with_sizes, aten.unsafe_split, aten.slice, aten.select, aten.unbind}
RESHAPES = {aten.view, aten._unsafe_view, aten._reshape_alias}
MOVES = {aten.transpose, aten.permute, aten.t, aten.expand, aten.squeeze, aten.unsqueeze}
MOVES |= {aten.unfold, aten.alias}
ONLY_SHAPES = {aten.zeros_like, aten.ones_like, aten.empty_like, aten.full_like}
ONLY_SHAPES |= {aten.new_zeros, aten.new_ones, aten.new_empty, aten.new_full}
FEATURES = re.compile("hidden|pool|embed|feature|cache|past|attention|state|router|latent|mem")
MOST_SOURCES = 3  # of a query or key; more is a residual stream


@dataclass(frozen=True)
class Flow:
    """Where a tensor came from."""

    weights: frozenset = frozenset()  # it is these weights, perhaps rearranged, and no activation
    layers: frozenset = frozenset()  # the weights whose products it was last made from
    is_plain: bool = True  # no norm or product of activations came after those
    # For some of those layers, a function that gives each entry's output row in that layer. It
    # gives a set of rows once entries have been mixed.
    rows: Mapping = field(default_factory=dict)
    scores: tuple = ()  # the pairs of activations whose products it holds
    is_softmax: bool = False


def _row_set(rows):
    if isinstance(rows, frozenset):
        return rows
    rows = rows[tuple(slice(1 if step == 0 else None) for step in rows.stride())]
    return frozenset(torch.bincount(rows.flatten() + 1)[1:].nonzero().flatten().tolist())


def _runs(rows):
    starts = sorted(row for row in rows if row - 1 not in rows)
    return list(zip(starts, sorted(row + 1 for row in rows if row + 1 not in rows), strict=True))


def flow_of(tensor):
    return getattr(tensor, "flow", None)


class Tracer(MetaMode):
    def __init__(self, params):
        super().__init__()
        self.params = params
        self.marks = defaultdict(set)
        self.feeds = defaultdict(set)
        self.attention = defaultdict(lambda: defaultdict(set))
        self.head_sizes = defaultdict(set)
        for name, param in self.params.items():
            param.flow = Flow(weights=frozenset([name]))

    def mark(self, names, mark):
        for name in names:
            self.marks[name].add(mark)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = self.run(op, args, kwargs or {})
        sources = [tensor for tensor in tensors_in((args, kwargs)) if flow_of(tensor)]
        kind = op.overloadpacket
        if not sources or kind in ONLY_SHAPES:
            return result
        for position, output in enumerate(tensors_in(result)):
            if not (output.is_floating_point() or output.is_complex()):
                continue
            if kind in PRODUCTS:
                output.flow = self.multiply(kind, args, output)
            elif kind is aten.embedding:
                self.mark(flow_of(sources[0]).weights, "added")
                output.flow = Flow()
            else:
                output.flow = self.combine(op, args, sources, output, position)
            if op._schema.is_mutable and output._base is not None:
                base = output._base
                parts = [output, base] if flow_of(base) else [output]
                base.flow = self.combine(aten.cat.default, (), parts, base, 0)
        return result

    def combine(self, op, args, sources, output, position):
        flows = [flow_of(tensor) for tensor in sources]
        weights = frozenset().union(*(flow.weights for flow in flows))
        if all(flow.weights for flow in flows):
            return Flow(weights=weights)
        self.mark(weights, "added")
        kind = op.overloadpacket
        layers = frozenset().union(*(flow.layers for flow in flows))
        is_gated = kind is aten.mul and sum(bool(flow.layers) for flow in flows) > 1
        is_softmax = kind in SOFTMAXES or any(flow.is_softmax for flow in flows)
        followed = {name for flow in flows for name in flow.rows}
        return Flow(
            layers=layers,
            is_plain=all(flow.is_plain for flow in flows) and kind not in NORMS and not is_gated,
            rows={
                name: self.follow_rows(name, op, args, sources, output.shape, position)
                for name in (followed if len(layers) <= MOST_SOURCES else ())
            },
            scores=tuple({id(pair): pair for flow in flows for pair in flow.scores}.values())[:8],
            is_softmax=is_softmax,
        )

    @staticmethod
    def follow_rows(name, op, args, sources, shape, position):
        """Lazily, since few tensors reach an attention."""
        kind = op.overloadpacket
        carriers = [(flow_of(t).rows[name], t.shape) for t in sources if name in flow_of(t).rows]
        whole = [rows for rows, own_shape in carriers if own_shape == shape]
        keeps_places = torch.Tag.pointwise in op.tags or kind in (
            *NORMS,
            aten._to_copy,
            aten.detach,
        )
        if keeps_places and len(set(whole)) == 1:
            return whole[0]

        @functools.cache
        def rows():
            before = [rows() for rows in (keeps_places and whole) or [c[0] for c in carriers]]
            if len(sources) == 1 and isinstance(before[0], torch.Tensor):
                if kind in RESHAPES:
                    return before[0].reshape(shape)
                if kind is aten.constant_pad_nd:
                    return op(before[0], args[1], -1)
                if kind in CUTS or kind in MOVES:
                    return tensors_in(op(before[0], *args[1:]))[position]
            return frozenset().union(*map(_row_set, before))

        return rows

    def multiply(self, kind, args, output):
        factors = [args[position] for position in PRODUCTS[kind]]
        left, right = (flow_of(factor) or Flow() for factor in factors)
        if not (left.weights or right.weights):
            return self.multiply_activations(kind, args, *factors)
        matrix, other = (factors[1], left) if right.weights else (factors[0], right)
        names = flow_of(matrix).weights
        self.mark(other.weights, "added")
        if kind is aten.convolution:
            if 1 < args[8] == args[0].shape[1]:
                self.mark(names, "depthwise")
                rows = other.rows
                if output.shape[1] == args[8]:
                    rows = {n: _along_channels(r, output.shape) for n, r in rows.items()}
                return replace(other, weights=frozenset(), rows=rows)
            axis, output_axis = int(args[6]), 1
        else:
            axis = output_axis = -1 if right.weights else -2
        self.mark(other.layers, "feeds a layer")
        self.mark(names, "multiplied")
        rows = {}
        for name in names:
            self.feeds[name].update(other.rows)
            numbers = self.output_rows(name, matrix, axis)
            if numbers is not None:
                sizes = [1] * output.ndim
                sizes[output_axis] = -1
                if len(numbers) == output.shape[output_axis]:
                    rows[name] = functools.partial(numbers.view(sizes).expand, output.shape)
        return Flow(layers=names, rows=rows)

    def output_rows(self, name, matrix, axis):
        """Which of a weight's outputs this view of it makes, and whether it is stored (in, out)."""
        param, count = self.params[name], matrix.shape[axis]
        if matrix.untyped_storage() is not param.untyped_storage():
            return torch.arange(count, dtype=torch.int32) if matrix.shape == param.shape else None
        step = max(1, matrix.stride(axis))
        if param.ndim == 2 and step == 1 < min(param.shape):
            self.marks[name].add("transposed")
        first = matrix.storage_offset() // step
        return torch.arange(first, first + count, dtype=torch.int32)

    def multiply_activations(self, kind, args, *factors):
        flows = [flow_of(factor) or Flow() for factor in factors]
        layers = flows[0].layers | flows[1].layers
        if not all(flow_of(factor) for factor in factors):  # a fixed filter, or a projection
            self.mark(layers if len(layers) <= MOST_SOURCES else (), "mixed")
            return Flow(layers=layers, is_plain=False)
        for weighing, value in ((flows[0], factors[1]), (flows[1], factors[0])):
            if weighing.is_softmax:
                for pair in weighing.scores:
                    for factor in pair:
                        self.note(factor, "scores")
                if weighing.scores:
                    self.note(value, "values")
                paired = (flow_of(factor).layers for pair in weighing.scores for factor in pair)
                added = weighing.layers.difference(*paired)
                self.mark(added, "adds to scores")
                self.mark({before for name in added for before in self.feeds[name]}, "mixed")
                return Flow(layers=layers, is_plain=False)
        for flow in flows:
            self.mark(flow.layers if len(flow.layers) <= MOST_SOURCES else (), "mixed")
        bias = flow_of(args[0]) if kind is aten.baddbmm else None
        return Flow(layers=layers, is_plain=False, scores=(factors, *(bias.scores if bias else ())))

    def note(self, factor, use):
        flow = flow_of(factor)
        for name, rows in flow.rows.items():
            self.attention[name][use] |= _row_set(rows())
            if len(flow.layers) == 1:
                self.head_sizes[name].update(factor.shape[-2:])
            self.mark(self.feeds[name] if len(self.feeds[name]) == 1 else (), "factor")

    def leave(self, value, key=""):
        """Marks the layers whose outputs the model returns."""
        if isinstance(value, Mapping):
            for inner, item in value.items():
                self.leave(item, f"{key} {inner}")
        elif isinstance(value, list | tuple):
            for item in value:
                self.leave(item, key)
        elif isinstance(value, torch.Tensor) and (flow := flow_of(value)) and "router" not in key:
            is_stream = any("feeds a layer" in self.marks[name] for name in flow.layers)
            if not FEATURES.search(key):
                last = [n for n in flow.layers if "feeds a layer" not in self.marks[n]]
                self.mark(last, "ends" if flow.is_plain and not is_stream else "may end")
                self.mark(flow.layers if len(flow.layers) <= MOST_SOURCES else (), "may end")
            elif len(flow.layers) == 1:
                self.mark(flow.layers, "may end")

    def findings(self):
        """For each weight that the pass used: its marks, and its rows in any attention."""
        return {
            name: {
                "marks": sorted(marks),
                "rows": {use: _runs(rows) for use, rows in self.attention[name].items()},
                "head_sizes": sorted(self.head_sizes[name]),
            }
            for name, marks in self.marks.items()
        }


def _along_channels(rows, shape):
    def moved():
        before = rows()
        if isinstance(before, frozenset):
            return before
        return before[(slice(None), slice(None), *[slice(1)] * (before.ndim - 2))].expand(shape)

    return moved


def trace(params, function, args, kwargs, returns=""):
    tracer = Tracer(params)
    for tensor in tensors_in((args, kwargs)):
        if tensor.is_meta:
            tensor.flow = Flow()
    with torch.no_grad(), tracer:
        tracer.leave(function(*args, **kwargs), returns)
    return tracer.findings()
