"""Which launcher runs each kind of layer."""

from ssdserve.models.engines.fused.convolution.conv import ConvLauncher
from ssdserve.models.engines.fused.convolution.depthwise import DepthwiseLauncher
from ssdserve.models.engines.fused.convolution.layers import Conv, Depthwise
from ssdserve.models.engines.fused.kernel.launcher import Launcher
from ssdserve.models.engines.fused.layers.attention import Attention, AttentionLauncher
from ssdserve.models.engines.fused.layers.gather import Gather, GatherLauncher
from ssdserve.models.engines.fused.layers.group_norm import GroupNorm, GroupNormLauncher
from ssdserve.models.engines.fused.layers.map import Map, MapLauncher
from ssdserve.models.engines.fused.layers.matmul import MatMul, MatMulLauncher
from ssdserve.models.engines.fused.layers.pool import GlobalPool, GlobalPoolLauncher
from ssdserve.models.engines.fused.layers.sampling import Sampling, SamplingLauncher
from ssdserve.models.engines.fused.layers.top_k import TopK, TopKLauncher
from ssdserve.models.engines.fused.network import Layer, Step

_LAUNCHERS: dict[type[Layer], type[Launcher]] = {
    Conv: ConvLauncher,
    Depthwise: DepthwiseLauncher,
    Attention: AttentionLauncher,
    Gather: GatherLauncher,
    GlobalPool: GlobalPoolLauncher,
    GroupNorm: GroupNormLauncher,
    Map: MapLauncher,
    MatMul: MatMulLauncher,
    Sampling: SamplingLauncher,
    TopK: TopKLauncher,
}


def make_launcher(step: Step) -> Launcher:
    return _LAUNCHERS[type(step.layer)](step)
