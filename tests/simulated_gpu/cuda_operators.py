"""The operators that only CUDA has, written in other operators. Each counts as one launch."""

import contextlib
import functools
import warnings

import torch
from torch.utils import _pytree as pytree

from simulated_gpu import native

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")


def cudnn_batch_norm(x, weight, bias, mean, var, training, momentum, eps):
    reserve = x.new_empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(x, weight, bias, mean, var, training, momentum, eps), reserve


def cudnn_batch_norm_backward(x, gradient, weight, mean, var, saved_mean, saved_var, eps, reserve):
    return aten.native_batch_norm_backward(gradient, x, weight, mean, var, saved_mean, saved_var, True, eps, [True] * 3)


def lstm_cell(from_x, from_h, c, bias_x=None, bias_h=None):
    i, f, g, o = (from_x + from_h + (0 if bias_x is None else bias_x + bias_h)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(dh, dc, old_c, new_c, gates, has_bias):
    (i, f, g, o), shown = gates.chunk(4, 1), new_c.tanh()
    dh = torch.zeros_like(new_c) if dh is None else dh
    dc = dh * o * (1 - shown * shown) + (0 if dc is None else dc)
    parts = [dc * g * i * (1 - i), dc * old_c * f * (1 - f), dc * i * (1 - g * g), dh * shown * o * (1 - o)]
    d_gates = torch.cat(parts, 1)
    return d_gates, dc * f, d_gates.sum(0) if has_bias else None


def gru_cell(from_x, from_h, h, bias_x=None, bias_h=None):
    x_r, x_z, x_n = (from_x if bias_x is None else from_x + bias_x).chunk(3, 1)
    h_r, h_z, h_n = (from_h if bias_h is None else from_h + bias_h).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return n + z * (h - n), torch.cat([r, z, n, h, h_n], 1)


def gru_cell_backward(dh, kept, has_bias):
    r, z, n, h, h_n = kept.chunk(5, 1)
    dz, dn = dh * (h - n) * z * (1 - z), dh * (1 - z) * (1 - n * n)
    d_from_x, d_from_h = (torch.cat([dn * h_n * r * (1 - r), dz, last], 1) for last in (dn, dn * r))
    biases = (d_from_x.sum(0), d_from_h.sum(0)) if has_bias else (None, None)
    return d_from_x, d_from_h, dh * z, *biases


def named_arguments(operator, args, kwargs):
    return {**dict(zip([argument.name for argument in operator._schema.arguments], args)), **kwargs}


def rnn_results(given, x, h, c, *weights):
    """What cuDNN's layers give. Its modes are numbers, and it takes a missing cell state for None."""
    assert not given["dropout"] and not given["batch_sizes"], "the simulated cuDNN has no dropout, and no packing"
    layers = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru][given["mode"]]
    options = given["weight_stride0"] >= 4, given["num_layers"], 0.0, True, given["bidirectional"], given["batch_first"]
    with torch.backends.cudnn.flags(enabled=False):
        return layers(x, h if c is None else (h, c), weights, *options)


def cudnn_rnn(*args, **kwargs):
    given = named_arguments(aten._cudnn_rnn.default, args, kwargs)
    x = given["input"]
    assert given["weight_buf"] is not None, "cuDNN warns of weights that are not flattened"
    assert all(state is None or state.is_contiguous() for state in (given["hx"], given["cx"]))
    y, h, *c = rnn_results(given, x, given["hx"], given["cx"], *given["weight"])
    reserve = x.new_empty(int(given["train"]), dtype=torch.uint8)
    return y, h, c[0] if c else x.new_empty(0), reserve, given["weight_buf"]


def cudnn_rnn_backward(*args, **kwargs):
    given = named_arguments(aten._cudnn_rnn_backward.default, args, kwargs)
    assert given["train"] and given["reserve"].numel(), "cudnn RNN backward can only be called in training mode"
    sources = [given["input"], given["hx"], given["cx"], *given["weight"]]
    with with_autograd():
        leaves = [None if source is None else source.clone().requires_grad_() for source in sources]
        results = rnn_results(given, *leaves)
        cotangents = [given[name] for name in ("grad_output", "grad_hy", "grad_cy")]
        total = sum((result * cotangent).sum() for result, cotangent in zip(results, cotangents))
        found = iter(torch.autograd.grad(total, [leaf for leaf in leaves if leaf is not None]))
    dx, dh, dc, *d_weights = (None if leaf is None else next(found) for leaf in leaves)
    return dx, dh, dc, d_weights


@contextlib.contextmanager
def with_autograd():
    """A kernel runs beneath autograd."""
    included = torch._C._dispatch_tls_local_exclude_set().remove(torch._C.DispatchKey.AutogradFunctionality)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), included),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def cudnn_rnn_flatten_weight(weights, *_):
    return torch.cat([weight.flatten() for weight in weights])


def attention_weights(given):
    assert not given.get("dropout_p"), "the simulated attention has no dropout"
    query, key, bias = given["query"].float(), given["key"].float(), given.get("attn_bias")
    scale = given.get("scale") or query.shape[-1] ** -0.5
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    if given.get("is_causal"):
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1), scale


def attention(operator, on_host, *args, **kwargs):
    given = named_arguments(operator, args, kwargs)
    return as_promised(operator, args, kwargs, [attention_weights(given)[0] @ given["value"].float()], on_host)


def attention_backward(operator, *args, **kwargs):
    given = named_arguments(operator, args, kwargs)
    (weights, scale), gradient = attention_weights(given), args[0].float()
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    d_weights = gradient @ value.mT
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
    found = [d_scores @ key * scale, d_scores.mT @ query * scale, weights.mT @ gradient, d_scores]
    return as_promised(operator, args, kwargs, found)


def as_promised(operator, args, kwargs, values, on_host=()):
    """`values`, and then zeros, with the types and strides that the operator's meta function gives its results."""

    def like(tensor, device="meta"):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    meta_args, meta_kwargs = pytree.tree_map_only(torch.Tensor, like, (args, kwargs))
    results = list(operator(*meta_args, **meta_kwargs))
    for position, result in enumerate(results):
        if isinstance(result, torch.Tensor):
            results[position] = like(result, "cpu" if position in on_host else args[0].device).zero_()
            if position < len(values):
                results[position].copy_(values[position].sum_to_size(result.shape))
    return tuple(results)


def rms_norm(x, shape, weight, eps):
    mean_square = x.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (mean_square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x * scale * (1 if weight is None else weight)).contiguous(), scale


def kernels():
    yield from {
        "cudnn_batch_norm": cudnn_batch_norm,
        "cudnn_batch_norm_backward": cudnn_batch_norm_backward,
        "_cudnn_rnn": cudnn_rnn,
        "_cudnn_rnn_backward": cudnn_rnn_backward,
        "_cudnn_rnn_flatten_weight": cudnn_rnn_flatten_weight,
        "_fused_rms_norm": rms_norm,
        "_fused_rms_norm_backward": torch._decomp.decomposition_table[aten._fused_rms_norm_backward.default],
        "_thnn_fused_gru_cell": gru_cell,
        "_thnn_fused_gru_cell_backward": gru_cell_backward,
        "_thnn_fused_lstm_cell": lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    }.items()
    for kind, on_host in (("efficient", (2, 3)), ("flash", ()), ("cudnn", ())):
        name = f"_scaled_dot_product_{kind}_attention"
        yield name, functools.partial(attention, getattr(aten, name).default, on_host)
        yield f"{name}_backward", functools.partial(attention_backward, getattr(aten, f"{name}_backward").default)


def as_one_launch(function, *args, **kwargs):
    """In a graph its parts are kernels of their own."""
    counts = native.counts()
    launches, ran, launched = counts.launches, counts.kernels, not torch.cuda.is_current_stream_capturing()
    results = function(*args, **kwargs)
    counts.launches, counts.kernels = launches + launched, ran + launched
    return results


def without_cudnn(forward):
    """Torch's own recurrent layers call cuDNN before they reach any operator, unless their tensors are fake."""

    @functools.wraps(forward)
    def call(*args, **kwargs):
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return forward(*args, **kwargs)
        with torch.backends.cudnn.flags(enabled=False):
            return forward(*args, **kwargs)

    return call


def register():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding
        for name, function in kernels():
            library.impl(name, functools.partial(as_one_launch, function), "CUDA", allow_override=True)
    torch.nn.RNNBase.flatten_parameters = lambda self: None
    for layer in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
        layer.forward = without_cudnn(layer.forward)
