"""What tells whether a loop has settled, and whether it is in use."""

from torch import Tensor

# The state must lower the loss by this many nats a token, plus this share of it.
LEAST_GAIN, LEAST_GAIN_SHARE = 0.001, 0.01
LEAST_FELT_SHARE = 0.001  # Less is lost in bf16's rounding, so the state is as good as unused.


def norm_diff(state: Tensor, previous: Tensor) -> Tensor:
    """Of what `HiveModel.felt` gives. Where that is nothing, the state is unused, and has not settled."""
    return ((state.float() - previous).norm(dim=-1) / state.float().norm(dim=-1)).nan_to_num(1, 1)


def felt_share(felt: Tensor, state: Tensor) -> Tensor:
    return felt.float().norm(dim=-1) / state.float().norm(dim=-1)


def idle_loop_warning(depth: int, loss: float, without_state: float) -> str | None:
    """`without_state` is the loss when the last iteration starts from s_0."""
    if not without_state - loss < LEAST_GAIN + LEAST_GAIN_SHARE * loss:
        return None
    return (
        f"the loop is not in use: at depth {depth} the loss is {loss:.4f}, "
        f"and {without_state:.4f} if the last iteration gets no state from those before"
    )
