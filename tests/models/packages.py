"""Entry points of published packages, unedited, with small random weights. Each builder gives a model and its input."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

PACKAGES = {}


class Package(NamedTuple):
    build: object
    file: str  # a part of the path of the file that has the main loop
    trains: bool
    exports: bool


def package(file, trains=True, exports=True):
    return lambda build: PACKAGES.setdefault(build.__name__, Package(build, file, trains, exports))


@contextlib.contextmanager
def without_torchscript():
    """Some packages script a few functions when they are imported, and the newest torch cannot."""
    with mock.patch.object(torch.jit, "script", getattr(torch.jit, "script", lambda function: function), create=True):
        yield


class Calls(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def _ode(solve, steps, **options):
    field = Calls(lambda m, t, y: m.net(y).tanh() * t.cos(), net=nn.Linear(3, 3))
    model = Calls(lambda m, y, t: solve(m.field, y, t, **options), field=field)
    return model, (torch.randn(2, 3), torch.linspace(0, 2, steps))


@package("solvers.py")
def torchdiffeq_rk4():
    from torchdiffeq import odeint

    return _ode(odeint, 12, method="rk4")


@package("rk_common.py")
def torchdiffeq_dopri5():
    from torchdiffeq import odeint

    # The choice of step sizes magnifies rounding, which in float32 would hide a fault.
    model, args = _ode(odeint, 5, method="dopri5", rtol=1e-4, atol=1e-5)
    return model.double(), tuple(arg.double() for arg in args)


@package("solvers.py", exports=False)
def torchdiffeq_adjoint():
    from torchdiffeq import odeint_adjoint

    return _ode(odeint_adjoint, 12, method="rk4")


@package("torchcrf")
def crf_likelihood():
    from torchcrf import CRF

    mask = torch.arange(12)[:, None] < torch.tensor([12, 7])
    model = Calls(lambda m, *args: m.crf(*args), crf=CRF(4))
    return model, (torch.randn(12, 2, 4), torch.randint(4, (12, 2)), mask)


@package("_sinkhorn.py")
def pot_sinkhorn():
    import ot

    model = Calls(lambda m, a, b, cost: ot.sinkhorn(a, b, cost * m.scale, 0.5, numItermax=200, stopThr=1e-5))
    model.scale = nn.Parameter(torch.ones(()))
    return model, (torch.full((5,), 0.2), torch.full((4,), 0.25), torch.rand(5, 4))


@package("fp_iter.py")
def torchdeq_fixed_point():
    from torchdeq import get_deq

    def solve(m, x):
        return m.deq(lambda z: (0.5 * m.layer(z) + x).tanh(), torch.zeros_like(x))[0][-1]

    deq = get_deq(f_solver="fixed_point_iter", f_max_iter=12, f_tol=1e-3)
    return Calls(solve, deq=deq, layer=nn.Linear(4, 4)), (torch.randn(2, 4),)


@package("pipeline_ddim.py", trains=False)
def diffusers_ddim():
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "add_attention": False}
    unet = diffusers.UNet2DModel(4, block_out_channels=(4,), layers_per_block=1, norm_num_groups=2, **blocks)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())

    def sample(m):
        return torch.as_tensor(m.pipeline(num_inference_steps=12, output_type="pt").images)

    return Calls(sample, unet=unet, pipeline=pipeline), ()


def _transformer(name, **options):
    import transformers

    config = getattr(transformers, f"{name}Config")(vocab_size=16, hidden_size=8, use_cache=False, **options)
    model = Calls(lambda m, ids: m.net(ids).last_hidden_state, net=getattr(transformers, f"{name}Model")(config))
    return model, (torch.randint(16, (2, 12)),)


@package("modeling_mamba.py")
def transformers_mamba():
    return _transformer("Mamba", num_hidden_layers=1, state_size=4)


@package("modeling_rwkv.py")
def transformers_rwkv():
    return _transformer("Rwkv", num_hidden_layers=2, context_length=16, rescale_every=0)


@package("modeling_llama.py", exports=False)
def transformers_llama():
    return _transformer("Llama", num_hidden_layers=4, num_attention_heads=2, intermediate_size=8)


@package("policies.py")
def sb3_recurrent_policy():
    from gymnasium import spaces
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    def evaluate(m, observations, actions, h, starts):
        return m.policy.evaluate_actions(observations, actions, RNNStates((h, h * 2), (h * 3, h * 4)), starts)

    spaces = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)
    policy = RecurrentActorCriticPolicy(*spaces, lambda _: 1e-3, net_arch=[4], lstm_hidden_size=4)
    starts = (torch.arange(24) % 5 == 0).float()
    return Calls(evaluate, policy=policy), (torch.randn(24, 3), torch.randint(2, (24,)), torch.randn(1, 2, 4), starts)


@package("cfc.py")
def ncps_cfc():
    from ncps.torch import CfC

    return CfC(3, 4, backbone_units=4), (torch.randn(2, 12, 3),)


@package("ltc.py")
def ncps_ltc():
    from ncps.torch import LTC

    return LTC(3, 4), (torch.randn(2, 12, 3),)


@package("snn.py")
def norse_recurrent_lif():
    with without_torchscript():
        from norse.torch import LIFRecurrent

    return Calls(lambda m, x: m.lif(x)[0], lif=LIFRecurrent(3, 4)), (5 * torch.randn(12, 2, 3),)


@package("connected_components.py", trains=False)
def kornia_components():
    from kornia.contrib import connected_components

    return Calls(lambda _, image: connected_components(image, 12)), ((torch.rand(1, 1, 6, 6) > 0.5).float(),)


@package("appnp.py")
def geometric_appnp():
    with without_torchscript():
        from torch_geometric.nn import APPNP

    def propagate(m, x, edges):
        return m.appnp(m.layer(x), edges)

    model = Calls(propagate, appnp=APPNP(12, 0.1, add_self_loops=False), layer=nn.Linear(3, 3))
    return model, (torch.randn(6, 3), torch.randint(6, (2, 14)))


@package("linear_cg.py", trains=False)
def linear_operator_cg():
    with without_torchscript():
        from linear_operator.utils import linear_cg

    root = torch.randn(16, 16)
    model = Calls(lambda _, matrix, b: linear_cg(matrix.matmul, b, max_iter=30, max_tridiag_iter=0, tolerance=1e-3))
    return model, (root @ root.T / 16 + torch.eye(16), torch.randn(16, 2))


@package("sinkhorn_divergence.py", exports=False)
def geomloss_sinkhorn():
    from geomloss import SamplesLoss

    loss = SamplesLoss(blur=0.05, scaling=0.8, diameter=2.0, backend="tensorized")
    return Calls(lambda m, x, y: m.loss(m.layer(x), y), loss=loss, layer=nn.Linear(2, 2)), (*torch.rand(2, 5, 2),)


@package("autoregressive.py")
def nflows_autoregressive():
    from nflows.transforms import MaskedAffineAutoregressiveTransform as Transform

    return Calls(lambda m, z: m.transform.inverse(z), transform=Transform(12, 16)), (torch.randn(2, 12),)


@package("functional.py", trains=False)
def torchaudio_griffin_lim():
    from torchaudio.transforms import GriffinLim

    return GriffinLim(n_fft=16, n_iter=12, rand_init=False), (torch.rand(9, 10),)


@package("functional.py")
def torchrl_gae():
    from torchrl.objectives.value.functional import generalized_advantage_estimate as estimate

    def advantage(m, x, reward, done):
        values = m.critic(x)
        return estimate(torch.tensor(0.9), torch.tensor(0.8), values[:, :-1], values[:, 1:], reward, done)

    done = torch.rand(2, 12, 1) < 0.2
    return Calls(advantage, critic=nn.Linear(3, 1)), (torch.randn(2, 13, 3), torch.randn(2, 12, 1), done)


@package("transforms.py")
def zuko_autoregressive():
    from zuko.flows import MAF

    return Calls(lambda m, z: m.flow().transform.inv(z), flow=MAF(12, transforms=1, hidden_features=[16])), (
        torch.randn(2, 12),
    )


@package("mamba.py")
def mambapy_sequential():
    from mambapy.mamba import Mamba, MambaConfig

    return Mamba(MambaConfig(d_model=4, n_layers=1, d_state=2, pscan=False)), (torch.randn(2, 12, 4),)


@package("denoising_diffusion_pytorch.py", trains=False)
def denoising_diffusion_ddim():
    from denoising_diffusion_pytorch import GaussianDiffusion

    net = Calls(lambda m, x, t, _: m.layer(x) * (t / 50).cos()[:, None, None, None], layer=nn.Linear(4, 4))
    vars(net).update(channels=1, out_dim=1, self_condition=False)
    diffusion = GaussianDiffusion(net, image_size=4, timesteps=50, sampling_timesteps=12)
    return Calls(lambda m: m.diffusion.sample(2), diffusion=diffusion), ()


@package("raft.py", trains=False)  # It runs only in float32, whose rounding its gradients magnify.
def torchvision_raft():
    from torchvision.models.optical_flow import raft_small

    model = Calls(lambda m, a, b: m.raft(a, b, num_flow_updates=4)[-1], raft=raft_small())
    return model, (*torch.rand(2, 1, 3, 128, 128),)
