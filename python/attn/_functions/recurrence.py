"""One call of a linear attention, whichever rule it has."""

from collections.abc import Mapping
from typing import Any

from .._core.errors import Error
from .._core.tensors import Tensor, get_framework
from . import shipped
from .checks import FLOATS, check_flag, check_real, check_tensor, read_number

# Up to so many tokens in a sequence, a chunk would be mostly padding.
_MOST_STEPS = 4
_WIDEST = 256
# These say how to compute, and not what.
_HINTS = ("chunk_indices", "chunk_size", "cu_seqlens_cpu", "disable_recompute", "safe_gate")
_ALIASES = {
    "a_log": "A_log",
    "bias": "dt_bias",
    "channel_bias": "dt_bias",
    "initial": "initial_state",
}


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if hasattr(tensor, "float") else tensor.astype("float32", copy=False)


class Recurrence:
    """Gathers and checks the arguments. `others` are those that the caller does not know."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, others: Mapping[str, Any]) -> None:
        for name, value in others.items():
            if name not in _HINTS and value is not None and value is not False:
                raise Error(f"attn.linear does not apply '{name}'")
        q, k, v = [check_tensor(n, x, 4, FLOATS) for n, x in zip("qkv", (q, k, v), strict=True)]
        self.framework = get_framework("q", q)
        q, k, v = self.framework.autocast(q, k, v)
        for name, x in (("q", q), ("v", v)):
            if not 0 < x.shape[3] <= _WIDEST:
                raise Error(f"'{name}' has {x.shape[3]} channels, but must have 1 to {_WIDEST}")
        self.heads, self.width = v.shape[2], q.shape[3]
        self.arguments: dict[str, Any] = {"q": q, "k": k, "v": v}
        self.settings: dict[str, object] = {"GROUPED": bool(q.shape[2] != self.heads)}
        self.aliases = dict(_ALIASES)

    def set_decay(self, name: str, g: Tensor, by_channel: bool) -> None:
        ours = "gk" if by_channel else "g"
        self.arguments[ours] = check_tensor(name, g, 4 if by_channel else 3, FLOATS)
        self.aliases[ours] = name

    def set_parameter(self, ours: str, value: Tensor, *shape: int) -> None:
        """For a tensor with an entry for each head, in any shape and type of float."""
        name = self.aliases.get(ours, ours)
        value = check_tensor(name, value, None, FLOATS)
        count = self.heads * (shape[0] if shape else 1)
        if value.reshape(-1).shape[0] != count:
            raise Error(f"'{name}' has the shape {list(value.shape)}, but needs {count} entries")
        self.arguments[ours] = _widen(value).reshape(self.heads, *shape)

    def set_activation(self, a_log: Tensor, dt_bias: Tensor, lower_bound: float | None) -> None:
        if "g" not in self.arguments and "gk" not in self.arguments:
            raise Error("'use_gate_in_kernel' needs 'g'")
        if a_log is None and lower_bound is None:
            raise Error("'use_gate_in_kernel' needs 'A_log'")
        self.settings["ACTIVATES"] = True
        if a_log is not None:
            self.set_parameter("a_log", a_log)
        if dt_bias is not None and "gk" in self.arguments:
            self.set_parameter("channel_bias", dt_bias, self.width)
        elif dt_bias is not None:
            self.set_parameter("bias", dt_bias)
        if lower_bound is not None:
            self.arguments["lower_bound"] = check_real("lower_bound", lower_bound)

    def set_delta(self, beta: Tensor, normalizes: bool, is_logit: bool, doubles: bool) -> None:
        is_logit = check_flag("use_beta_sigmoid_in_kernel", is_logit)
        if (doubles := check_flag("allow_neg_eigval", doubles)) and not is_logit:
            raise Error("'allow_neg_eigval' needs 'use_beta_sigmoid_in_kernel'")
        self.arguments["beta"] = check_tensor("beta", beta, 3, FLOATS)
        self.settings["SIGMOID"] = is_logit + doubles
        self.settings["NORMALIZE"] = check_flag("use_qk_l2norm_in_kernel", normalizes)

    def run(
        self,
        scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        state_v_first: bool,
        cu_seqlens: Tensor | None,
        may_step: bool = False,
    ) -> tuple[Tensor, ...]:
        arguments, settings = self.arguments, self.settings
        (batch, tokens, *_), values = arguments["q"].shape, arguments["v"].shape[3]
        sequences = batch
        if scale is not None:
            arguments["scale"] = check_real("scale", read_number("scale", scale))
        if cu_seqlens is not None:
            arguments["cu_seqlens"] = check_tensor("cu_seqlens", cu_seqlens, 1, ("i32", "i64"))
            if batch != 1:
                raise Error(f"with 'cu_seqlens', 'q' must have a batch of 1, not {batch}")
            if (sequences := arguments["cu_seqlens"].shape[0] - 1) < 0:
                raise Error("'cu_seqlens' needs at least one offset")
        settings["V_FIRST"] = is_turned = check_flag("state_v_first", state_v_first)
        if initial_state is not None:
            state = check_tensor("initial_state", initial_state, 4, FLOATS)
            sides = (values, self.width) if is_turned else (self.width, values)
            if list(state.shape) != (shape := [sequences, self.heads, *sides]):
                raise Error(f"'initial_state' has the shape {list(state.shape)}, not {shape}")
            arguments["initial"] = _widen(state)
        settings["FINAL"] = check_flag("output_final_state", output_final_state)
        # Token by token, a gradient would keep a state for each.
        steps = (
            may_step
            and tokens * batch <= _MOST_STEPS * sequences
            and self.framework.can_write([*arguments.values()])
        )
        program = shipped.STEPWISE if steps else shipped.CHUNKED
        return tuple(shipped.run(program, arguments, settings, self.aliases))
