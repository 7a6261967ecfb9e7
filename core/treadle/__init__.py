"""Python kernels, compiled to SIMD on all cores, that run on any framework's tensors."""

from treadle import config as config
from treadle.errors import CompileError as CompileError
from treadle.errors import PluginError as PluginError
from treadle.runtime.device import Device as Device
from treadle.runtime.device import DeviceLike as DeviceLike
from treadle.runtime.device import ScopedDevice as ScopedDevice
from treadle.runtime.device import get_device as get_device
from treadle.runtime.device import get_devices as get_devices
from treadle.runtime.device import get_preferred_device as get_preferred_device
from treadle.runtime.device import is_cpu_available as is_cpu_available
from treadle.runtime.device import is_cuda_available as is_cuda_available
from treadle.runtime.device import is_device_available as is_device_available
from treadle.runtime.device import set_device as set_device
from treadle.runtime.device import synchronize as synchronize
from treadle.runtime.device import synchronize_device as synchronize_device

__version__ = "0.1.0"
