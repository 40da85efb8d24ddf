"""What PyArmNN adds to a call, for networks that are built and networks that are parsed."""

from benchmarks.harness import Comparison, Side
from benchmarks.interfaces import armnn_networks
from benchmarks.peers import versions

SUITE = Comparison(
    title="The Arm NN interface",
    cases=armnn_networks.cases,
    sides=(
        Side("interface", armnn_networks.interface, versions.tilewright),
        Side("native", armnn_networks.native, versions.tilewright),
    ),
)
