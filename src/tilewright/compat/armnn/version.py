"""The version of Arm NN's interface that scripts may count on: that of release 20.08."""

ARMNN_VERSION = "22.0.0"


def GetVersion() -> str:
    return ARMNN_VERSION


def GetMajorVersion() -> str:
    return ARMNN_VERSION.split(".")[0]


def GetMinorVersion() -> str:
    return ARMNN_VERSION.split(".")[1]
