"""The torch.optim.Optimizer that all of ours derive from."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypedDict, TypeVar, overload

import torch

from rankone._checkpoint import flattened, format_2, other_libraries, version_1
from rankone._distributed import deepspeed, shards
from rankone._distributed.ranks import Ranks, StepCounts
from rankone._optimizer import groups, routing, zero_redundancy
from rankone._optimizer.engine import Weights
from rankone._optimizer.groups import ORIGIN, Group
from rankone._optimizer.loop_watch import LoopWatch
from rankone._optimizer.routes import Routes
from rankone._optimizer.table import TABLE, plain
from rankone._optimizer.unflattened import Unflattened

Params = (
    torch.nn.Module
    | Iterable[torch.Tensor]
    | Iterable[tuple[str, torch.Tensor]]
    | Iterable[dict[str, Any]]
)
_Loss = TypeVar("_Loss")
_NO_GROUP: Group = {"params": []}


class Options(TypedDict, total=False):
    """The keyword arguments of every optimizer."""

    maximize: bool
    fused: bool | None
    capturable: bool
    seed: int
    stochastic_rounding: bool | None
    cautious_decay: bool
    state_dtype: torch.dtype | None
    split_attention: str | None  # not Lion's
    process_group: "torch.distributed.ProcessGroup | None"


class Optimizer(torch.optim.Optimizer):
    """The base of rankone's optimizers, for `isinstance` and annotations. Use a subclass of it.

    It is a `torch.optim.Optimizer`, and `param_groups` holds the groups as you gave them. Each
    weight has a route, which says what rule it follows; `routing()` lists them.

    Weights may be float32, float64, bfloat16 or float16, in any memory layout. Complex weights get
    AdamW on their real view, and lazy ones are routed once they have a shape. A frozen weight may
    be of any kind, such as float8, until it gets a gradient. A bad setting or an unsupported
    tensor, such as a sparse one, raises a `ValueError` or `TypeError` that names it.

    Examples:
        >>> optimizer = rankone.MuonAdamW(model, cautious_decay=True, state_dtype=torch.bfloat16)
        >>> isinstance(optimizer, rankone.Optimizer)
        True

    Keyword Args:
        maximize (bool): If true, climb the gradient instead of descending it.
        fused (bool | None): True requires rankone's own kernels, and false keeps to torch's
            operators. Left out, a CPU takes the kernels and any other device torch's operators.
        capturable (bool): If true, keep a copy of each group's `lr` on the device, so that the
            replays of a CUDA graph follow a schedule.
        seed (int): Picks `ROBN`'s bases and the noise of stochastic rounding. It is 0 unless
            given. torch's global generator is never used.
        stochastic_rounding (bool | None): Unless false, round bfloat16 and float16 weights at
            random, so that steps below their spacing still add up.
        cautious_decay (bool): If true, decay an entry only where the update also shrinks it
            (Chen et al. 2025). It applies to every rule, AdamW too.
        state_dtype (torch.dtype | None): `torch.bfloat16` or `torch.int8` stores the momentum in
            a half or about a quarter of float32's memory. Second moments stay as they are.
        split_attention (str | None): `"qkv"` treats the query, key and value of a fused projection
            as three matrices. `"heads"` cuts those three, fused or not, into one matrix for each
            head, and `lr` carries over. `Lion` does not take it.
        process_group (ProcessGroup | None): Under DDP, the ranks that share out the work of a
            step. Sharded weights bring their own.
    """

    _name: ClassVar[str]  # its row in the table, which checkpoints name
    _unflattened: Unflattened | None = None

    def __init__(self, params: Params, options: Mapping[str, Any], **settings: Any) -> None:
        options = dict(options)
        settings |= options.pop("_adamws", {})
        row = TABLE[self._name]
        unknown = sorted(options.keys() - {*row.defaults, *row.keys & {"adamw"}, "process_group"})
        defaults = {**row.defaults, **options, **settings}
        self._ranks = Ranks(defaults.pop("process_group", None))
        self._routes = Routes(self._name)
        # Only on request, as in torch: Lightning refuses to clip the gradients of such optimizers.
        self._step_supports_amp_scaling = bool(defaults["fused"] or defaults["capturable"])
        if "matrix_lr" in settings and defaults["fused"]:
            defaults["fused"] = None  # To AdamW it means "be fast", and not "or else raise".
        # torch would add the groups one by one, but they are routed together.
        super().__init__([_NO_GROUP], plain(defaults))
        self._all_groups = self.param_groups  # DeepSpeed steps with a list of one in its place.
        found = self._add_groups(groups.as_groups(params), unknown)
        deepspeed.refuse_stand_ins(ORIGIN)
        self._routes.given_at_once = len(self.param_groups)
        self._watch = LoopWatch(self.param_groups[0])
        if "matrix_lr" in settings or "matrix_lr" not in row.keys:
            self._watch.stop()
        self._warn(found, stacklevel=4 if "matrix_lr" in settings else 3)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Append a group, and route its parameters.

        Args:
            param_group: A dict with `"params"`, which may be a module, and any settings that
                differ from the optimizer's.

        Examples:
            >>> adapter = torch.nn.Linear(8, 8)
            >>> optimizer.add_param_group({"params": adapter, "rule": "adamw", "lr": 1e-4})
        """
        if param_group is not _NO_GROUP:
            self._warn(self._add_groups([param_group]), stacklevel=2)

    def _warn(self, messages: Iterable[str], stacklevel: int) -> None:
        for message in messages:
            warnings.warn(f"rankone.{self._name} {message}", stacklevel=stacklevel + 1)

    def _add_groups(self, dicts: Sequence[Any], unknown: Sequence[str] = ()) -> list[str]:
        first = len(self._weights().groups)
        try:
            given = [groups.read_given(group, self._name) for group in dicts]
            self._meet([param for each in given for param in each.names])
            self._refuse(unknown)
            routed, elsewhere = zero_redundancy.route(
                given, self._name, self, self._routes.first_stream
            )
            routes = self._routes.extended(routed.groups, routed.routes)
            routes.elsewhere = routes.elsewhere | dict(enumerate(elsewhere, first))
            weights = Weights(self._name, self.param_groups + routed.groups, routes, self._ranks)
            _check_disjoint(weights)
            engine = weights.check(first)
        except (TypeError, ValueError) as error:
            self._ranks.check_agreement([], error)
            raise
        weights.check_agreement(first)
        engine.open_connections()

        self._routes = routes
        routes.first_stream = routes.first_stream if first else routed.first_stream
        for own, group in zip(dicts, routed.groups, strict=True):
            # In AdamW's place, the user's dict is the group, unless another optimizer has it.
            if "matrix_lr" in self.defaults and type(own) is dict and ORIGIN not in own:
                own.update(group)
                group = own
            self.param_groups.append(groups.live(group))
        return routed.warnings

    def _meet(self, params: Sequence[torch.Tensor]) -> None:
        self._ranks.meet(params, needs_shapes=TABLE[self._name].needs_shapes)

    def _refuse(self, unknown: Sequence[str]) -> None:
        for key in unknown:
            remedy = ""
            if key in ("betas", "eps") and "adamw" in self.defaults:
                remedy = f"; to set AdamW's, pass adamw={{{key!r}: ...}}"
            elif key == "matrix_lr" and key in TABLE[self._name].keys:
                remedy = "; here lr is the matrices' rate, and matrix_lr belongs to from_adamw"
            raise TypeError(
                f"{type(self).__name__}() got an unexpected keyword argument {key!r}{remedy}"
            )

    def _weights(self) -> Weights:
        present = self.param_groups
        if self._unflattened:
            present = self._unflattened.groups(self, self._ranks)
        if not self._routes.fit(present):
            if not self._unflattened and self._follow_deepspeed():
                return self._weights()
            self._routes.follow_edits(present, self)
        return Weights(self._name, present, self._routes, self._ranks)

    def _follow_deepspeed(self) -> bool:
        """Whether it is DeepSpeed that has replaced the weights."""
        every = self._all_groups
        layout = TABLE[self._name].needs_shapes and deepspeed.layout_of(self, len(every))
        if not layout:
            return False
        if layout.shards:
            self._unflattened = Unflattened(every, layout)
            self._ranks.add_flat(layout.shards)
        else:  # Each copy takes its weight's route.
            pairs = zip(every, layout.weights, strict=True)
            self._routes.follow_edits([group | {"params": own} for group, own in pairs], self)
            self._routes.take(self.param_groups, self._routes.of_groups)
        return True

    def routing(self) -> routing.Routing:
        """Report which rule each parameter got, and why.

        Returns:
            One `(name, shape, rule, reason)` for each parameter. It prints as a table.

        Examples:
            >>> network = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Linear(32, 2))
            >>> [(entry.name, entry.rule) for entry in rankone.MuonAdamW(network).routing()]
            [('0.weight', 'muon'), ('0.bias', 'adamw'), ('1.weight', 'adamw'), ('1.bias', 'adamw')]
        """
        return routing.report(self._weights())

    def rates(self) -> dict[str, float]:
        """Report the learning rates of the next step. It waits for a rate that is on a device.

        Returns:
            A rate for each group's `"name"`, or else for each rule and role, as in `"adamw/head"`.
                Groups that step alike share an entry. A key that is taken gets the group's
                position added, as in `"muon/1"`.

        Examples:
            >>> rankone.Muon(model, lr=0.02).rates()
            {'muon': 0.02, 'adamw': 0.001}
        """
        weights = self._weights()
        labels = [(str(g.get("name", "")), g.get("initial_lr", 0)) for g in weights.groups]
        self._forget_peaks_without_state()
        return dict(weights.read(self.state, reads_rates=True).rates(labels))

    def step_counts(self) -> StepCounts:
        """Report this rank's part in the last step that it shared with other ranks.

        Returns:
            The `bytes_sent` to other ranks, the number of `collectives`, how many `matrices` it
                computed a direction for, and their estimated `flops`. A single process gets zeros.

        Examples:
            >>> optimizer.step_counts().bytes_sent
            0
        """
        return self._ranks.counts()

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Update every parameter that has a gradient. If any is refused, nothing changes.

        A step never writes to `.grad`. Ctrl-C takes effect between steps, so the weights and the
        state always move together.

        Args:
            closure: A function that computes the gradients and returns the loss. It runs first.

        Returns:
            What `closure` returned, or `None` without one.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self) -> None:
        weights = self._weights_on_ranks()
        self._forget_peaks_without_state()
        if weights.groups and (message := self._watch.warning(weights.groups[0], self._name)):
            self._warn([message], stacklevel=5)
        # GradScaler sets these two for the length of the step. With no gradient, the second is 0.
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if found_inf is not None:
            found_inf = torch.as_tensor(found_inf)
        if not self.state and not self._unflattened and _only_asks_for_state(weights):
            format_2.fill_in_state(weights, self.state, lambda param: param.grad is not None)
        else:
            weights.step(self.state, grad_scale, found_inf)

    def _forget_peaks_without_state(self) -> None:
        """A run starts anew when its state is cleared, as after a sweep of rates."""
        for group in () if self.state else self.param_groups:
            group[ORIGIN]["peak_lr"] = 0.0

    def _weights_on_ranks(self) -> Weights:
        """Accelerate shards a model after its optimizer is built, and swaps the shards in."""
        weights = self._weights()
        if not self.state and not self._ranks.shares:
            self._meet(weights.params())
            weights.check_agreement()
        return weights

    def state_dict(self) -> dict[str, Any]:
        """Return the settings, routes and state, as plain data that loads with `weights_only=True`.

        Examples:
            >>> resumed = rankone.MuonAdamW(model.parameters())
            >>> resumed.load_state_dict(optimizer.state_dict())
        """
        weights = self._weights()
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        # torch.distributed.checkpoint needs state for every trainable parameter, and no dtypes.
        if is_distributed and self.state:
            format_2.fill_in_state(weights, self.state, lambda param: param.requires_grad)

        def finish(_: object, state_dict: dict[str, Any]) -> None:
            format_2.write(state_dict, weights, self.state, names_dtypes=is_distributed)
            version_1.fold(state_dict, self.defaults)

        present, self.param_groups = self.param_groups, list(weights.groups)
        try:
            with self.register_state_dict_post_hook(finish, prepend=True):
                return super().state_dict()
        finally:
            self.param_groups = present

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a checkpoint's settings, routes and state. On an error, nothing changes.

        Args:
            state_dict: What `state_dict()` returned. `Muon` also takes that of `torch.optim.Muon`,
                and `Lion` that of `lion_pytorch.Lion`.
        """
        if isinstance(state_dict, Mapping):
            state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            replacement = pre_hook(self, state_dict)
            state_dict = state_dict if replacement is None else replacement
        weights = self._weights_on_ranks()
        state_dict = flattened.unflatten(state_dict, weights)
        format_2.check_stamps(state_dict, self._name)
        if not format_2.is_ours(state_dict):
            state_dict = other_libraries.convert(state_dict, weights)
        state_dict, regrouped, sources = version_1.regroup(state_dict, weights)
        loaded, state, found = format_2.read(state_dict, regrouped)

        count = len(self.param_groups)
        for group, own in zip(
            loaded.groups, self.param_groups if self._unflattened else (), strict=False
        ):
            group["params"] = own["params"]
        format_2.overwrite(self.param_groups, loaded.groups, sources)
        self._routes = loaded.routes
        self.state.clear()
        self.state.update(state)
        found += version_1.resize_schedulers(self.param_groups, count, sources)
        if state:
            self._watch.stop()
        self._warn(found, stacklevel=2)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def load_state_dicts(self, *state_dicts: dict[str, Any]) -> None:
        """Take over from several optimizers that shared a model, such as torch's Muon and AdamW.

        Args:
            *state_dicts: One from each of the old optimizers.

        Examples:
            >>> layer = torch.nn.Linear(8, 8)
            >>> muon, adamw = torch.optim.Muon([layer.weight]), torch.optim.AdamW([layer.bias])
            >>> rankone.Muon(layer).load_state_dicts(muon.state_dict(), adamw.state_dict())
        """
        for state_dict in state_dicts:
            format_2.check_stamps(state_dict, self._name)
        self.load_state_dict(other_libraries.merge(state_dicts))

    def __getstate__(self) -> dict[str, Any]:
        self._weights()
        ours = ("_routes", "_watch", "_ranks", "_step_supports_amp_scaling")
        return super().__getstate__() | {name: getattr(self, name) for name in ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = version_1.upgrade_pickle(state, self._name)
        had_the_key = "differentiable" in state.get("defaults", vars(self).get("defaults", ()))
        super().__setstate__(state)
        self._all_groups = self.param_groups
        if not had_the_key:  # torch adds it, and new groups would then differ from the original's.
            self.defaults.pop("differentiable", None)
        if "_routes" in state:  # Wrappers call this with the groups and the state alone.
            self._routes = self._routes.extended(self.param_groups, self._routes.of_groups, 0)


def _check_disjoint(weights: Weights) -> None:
    params = weights.params()
    if len(set(map(id, params))) < len(params):
        seen: dict[torch.Tensor, str] = {}
        for name, param in zip(weights.names(), params, strict=True):
            if param in seen:
                raise ValueError(f"{seen[param]} appears in more than one parameter group")
            seen[param] = name


def _only_asks_for_state(weights: Weights) -> bool:
    """torch.distributed.checkpoint creates state by a step with lr 0 and gradients of zero."""
    rates = (group["lr"] for group in weights.groups)
    # Its zero is on the host; reading any other would wait for the device.
    if not all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates):
        return False
    grads = (shards.local(param.grad) for param in weights.params() if param.grad is not None)
    return not weights.ranks.anywhere(
        any(g.is_sparse or (not g.is_meta and g.any()) for g in grads)
    )
