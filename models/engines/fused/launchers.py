"""Which launcher runs each kind of layer."""

from ssdserve.models.engines.fused.convolution.conv import ConvLauncher
from ssdserve.models.engines.fused.convolution.depthwise import DepthwiseLauncher
from ssdserve.models.engines.fused.convolution.layers import Conv, Depthwise
from ssdserve.models.engines.fused.kernel.launcher import Launcher
from ssdserve.models.engines.fused.layers.l2_norm import L2Norm, L2NormLauncher
from ssdserve.models.engines.fused.layers.map import Map, MapLauncher
from ssdserve.models.engines.fused.layers.pool import GlobalPool, GlobalPoolLauncher
from ssdserve.models.engines.fused.network import Layer, Step

_LAUNCHERS: dict[type[Layer], type[Launcher]] = {
    Conv: ConvLauncher,
    Depthwise: DepthwiseLauncher,
    GlobalPool: GlobalPoolLauncher,
    L2Norm: L2NormLauncher,
    Map: MapLauncher,
}


def make_launcher(step: Step) -> Launcher:
    return _LAUNCHERS[type(step.layer)](step)
