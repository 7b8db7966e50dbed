"""Spiking nets, diffusion samplers and a world model, from their own packages and unedited."""

import warnings

import pytest
import torch
from harness import Fn, assert_same, compiled_runs, gradients, loss, lowerings, state
from torch import nn
from torch.distributions import Independent, Normal, OneHotCategoricalStraightThrough, kl_divergence

import hopcompat as hc

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # what they say of their own imports
    import diffusers
    import snntorch as snn
    from snntorch import surrogate, utils
    from spikingjelly.activation_based import functional, neuron
    from tensordict import TensorDict
    from transformers.modeling_outputs import BaseModelOutput

TARGETS = ["lowered", "tuned", "export"]
STEPS = 6
# diffusers hands tensors to NumPy in a way that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")


@pytest.fixture(autouse=True)
def _default_validation():
    """The first `torch.compile` of a process switches it off."""
    torch.distributions.Distribution.set_default_validate_args(True)


def covering(names, shift=0):
    """Each name on each target. The default run takes each name once, and the targets in turn."""
    return [
        pytest.param(name, target, marks=() if target == TARGETS[(2 * i + shift) % 3] else pytest.mark.full)
        for i, name in enumerate(names)
        for target in TARGETS
    ]


def check(build, args, target, between=lambda model: None, left=lambda model: None, grad=True):
    """Two calls of two models from one seed. Some of these classes cannot be copied."""
    torch.manual_seed(0)
    model = build()
    torch.manual_seed(0)
    twin = build()
    twin.plain, grad = True, grad and target != "export"
    with lowerings() as seen, compiled_runs() as ran, torch.set_grad_enabled(grad):
        holder = function = hc.export(model, args).module() if target == "export" else model
        function = {"lowered": hc.lowered(), "tuned": hc.compile}.get(target, lambda same: same)(function)
        for _ in range(2):
            actual, ours = function(*args), (state(model), left(model))
            expected = twin(*args)
            assert_same(actual, expected)
            assert_same(holder.state_dict(), twin.state_dict())
            if target != "export":
                assert_same(ours, (state(twin), left(twin)))
            if grad:
                loss(actual).backward()
                loss(expected).backward()
                assert_same(gradients(model, (), zeros=True), gradients(twin, (), zeros=True))
            between(model)
            between(twin)
    assert any(lowering.call.kind == "scan" and lowering.call.trips >= STEPS - 2 for lowering in seen)
    assert len(ran) >= 2 or target != "tuned"
    if target == "export":
        assert {"scan", "while_loop"} & {getattr(node.target, "__name__", "") for node in holder.graph.nodes}


# Spiking nets

NEURONS = {
    "Leaky": lambda **options: snn.Leaky(0.9, learn_beta=True, **options),
    "Synaptic": lambda **options: snn.Synaptic(0.8, 0.9, spike_grad=surrogate.fast_sigmoid(), **options),
    "RLeaky": lambda **options: snn.RLeaky(0.9, linear_features=5, reset_mechanism="zero", **options),
    "Lapicque": lambda **options: snn.Lapicque(0.9, **options),
    "Alpha": lambda **options: snn.Alpha(0.9, 0.8, **options),
    "RSynaptic": lambda **options: snn.RSynaptic(0.8, 0.9, linear_features=5, **options),
    "SLSTM": lambda **options: snn.SLSTM(5, 5, threshold=0.1, **options),
}


def currents():
    return (3 * torch.randn(STEPS, 4, 3),)


@pytest.mark.parametrize(("name", "target"), covering(NEURONS))
def test_snntorch_with_explicit_state(name, target):
    def run(m, xs):
        def step(held, x):
            spikes, *rest = m.cell(m.norm(m.linear(x)), *held)
            return ((spikes, *rest) if name.startswith("R") else tuple(rest)), spikes

        start = m.cell.reset_mem()
        return m.ops.scan(step, start if isinstance(start, tuple) else (start,), xs)

    check(lambda: Fn(run, linear=nn.Linear(3, 5), norm=nn.BatchNorm1d(5), cell=NEURONS[name]()), currents(), target)


@pytest.mark.parametrize(("name", "target"), covering(NEURONS, 1))
def test_snntorch_with_hidden_state(name, target):
    def run(m, xs):
        m.net[2].reset_mem()
        return m.ops.map(m.net, xs)

    def build():
        return Fn(run, net=nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), NEURONS[name](init_hidden=True)))

    check(build, currents(), target)


@pytest.mark.parametrize("target", TARGETS)
def test_snntorch_s_own_reset(target):
    def run(m, xs):
        utils.reset(m.net)
        return m.ops.map(m.net, xs)

    snn.SpikingNeuron.init()
    layers = lambda: (nn.Linear(3, 5), snn.Leaky(0.9, init_hidden=True, output=True))  # noqa: E731
    check(lambda: Fn(run, net=nn.Sequential(*layers())), currents(), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("node", [neuron.LIFNode, neuron.ParametricLIFNode])
def test_spikingjelly(node, target):
    def run(m, xs):
        if target == "export":
            functional.reset_net(m.net)
        return m.ops.map(m.net, xs)

    def build():
        return Fn(run, net=nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), node(v_threshold=0.3)))

    check(build, currents(), target, lambda m: functional.reset_net(m.net), lambda m: m.net[2].v)


# Diffusion


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    net = diffusers.UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, attention_head_dim=4, **blocks)
    with torch.no_grad():  # The schedulers multiply its output by up to 150, and the tolerances are for values near 1.
        net.conv_out.weight /= 150
    return net


class Denoiser(nn.Linear):
    """A cheap stand-in for the UNet."""

    def forward(self, x, t):
        return diffusers.utils.BaseOutput(sample=super().forward(x).tanh() * (t / 1000).cos())


def sampler(kind, net):
    def run(m, x):
        def step(x, t):
            scaled = m.scheduler.scale_model_input(x, t) if hasattr(m.scheduler, "scale_model_input") else x
            return m.scheduler.step(m.net(scaled, t)["sample"], t, x).prev_sample, None

        return m.ops.scan(step, x, m.scheduler.timesteps)[0]

    model = Fn(run, net=net, scheduler=kind())
    restart(model)
    return model


def restart(model):
    model.scheduler.set_timesteps(STEPS)
    if hasattr(model.scheduler, "set_begin_index"):
        model.scheduler.set_begin_index(0)


def position(model):
    return getattr(model.scheduler, "step_index", None)


@pytest.mark.parametrize(("name", "target"), covering(["DDIM", "EulerDiscrete"]))
def test_sampling_from_a_unet(name, target):
    kind = getattr(diffusers, f"{name}Scheduler")
    check(lambda: sampler(kind, unet()), (torch.randn(2, 1, 4, 4),), target, restart, position)


SCHEDULERS = ["DDIM", "DDPM", "EulerDiscrete", "DPMSolverMultistep", "FlowMatchEulerDiscrete"]


@pytest.mark.parametrize(("name", "target"), covering(SCHEDULERS, 2))
def test_scheduler(name, target, monkeypatch):
    # Lowered draws have other values than the Python loop's.
    monkeypatch.setattr("diffusers.schedulers.scheduling_ddpm.randn_tensor", lambda shape, **_: torch.ones(shape))
    kind = getattr(diffusers, f"{name}Scheduler")
    check(lambda: sampler(kind, Denoiser(4, 4)), (torch.randn(2, 1, 4, 4),), target, restart, position)


# A world model


def rssm(m, observations, actions):
    """The noise is small, so that the results can be compared although the draws differ."""

    def normal(parameters):
        mean, spread = parameters.chunk(2, -1)
        return Independent(Normal(mean, spread.sigmoid() + 0.1), 1)

    def step(latent, x):
        h = m.cell(torch.cat([latent["z"], x["action"]], -1), latent["h"])
        prior, posterior = normal(m.prior(h)), normal(m.posterior(torch.cat([h, x["observation"]], -1)))
        z = posterior.mean + 1e-8 * posterior.rsample()
        choice = OneHotCategoricalStraightThrough(logits=h)
        terms = kl_divergence(posterior, prior) - prior.log_prob(z) + choice.entropy() + 1e-8 * choice.rsample().sum(-1)
        return TensorDict(h=h, z=z, batch_size=h.shape[:1]), terms

    start = TensorDict(h=actions.new_zeros(4, 5), z=actions.new_zeros(4, 2), batch_size=[4])
    final, terms = m.ops.scan(step, start, {"observation": observations, "action": actions})
    return final["h"], final["z"], terms


def world_model():
    return Fn(rssm, cell=nn.GRUCell(3, 5), prior=nn.Linear(5, 4), posterior=nn.Linear(8, 4))


@pytest.mark.parametrize("target", TARGETS)
def test_an_rssm_with_validation(target):
    check(world_model, (torch.randn(STEPS, 4, 3), torch.randn(STEPS, 4, 1)), target)


def test_validation_still_raises():
    observations = torch.randn(STEPS, 4, 3)
    observations[3, 0, 0] = torch.nan
    with hc.lowered(), pytest.raises(ValueError, match=r"Expected parameter loc .* to satisfy the constraint Real"):
        world_model()(observations, torch.randn(STEPS, 4, 1))


@pytest.mark.parametrize("mode", [torch.enable_grad, hc.lowered, hc.compile])
def test_tensordicts_and_model_outputs_go_round(mode):
    def step(carry, x):
        output, table = carry
        table["sum"] = table["sum"] + x["a"]
        table["seen", "last"] = x["a"] * output.last_hidden_state
        return (BaseModelOutput(last_hidden_state=table["sum"].sin()), table), table.select("sum").clone()

    def run(scan):
        start = BaseModelOutput(last_hidden_state=torch.ones(2, 3)), TensorDict(sum=torch.zeros(2, 3), batch_size=[2])
        return scan(step, start, xs)

    def python_scan(step, carry, xs):
        ys = []
        for x in xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    xs = TensorDict(a=torch.randn(STEPS, 2, 3), batch_size=[STEPS, 2])
    (output, table), ys = (mode(run) if mode is hc.compile else mode()(run))(hc.scan)
    (expected_output, expected_table), expected_ys = run(python_scan)
    assert type(output) is BaseModelOutput and (table.batch_size, ys.batch_size) == ((2,), (STEPS, 2))
    assert_same(output.last_hidden_state, expected_output.last_hidden_state)
    assert_same((table.to_dict(), ys.to_dict()), (expected_table.to_dict(), expected_ys.to_dict()))
