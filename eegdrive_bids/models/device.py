"""Selection of the torch device, precision and kernels. Imports only torch."""

from dataclasses import dataclass

import torch

from eegdrive_bids.core.errors import EegdriveError, build_name_error

PRECISIONS = {"float32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Backend:
    """A torch device, and the precision of the Transformer's encoder on it.

    Weights, optimizer, head and loss are float32 in either precision.
    """

    device: str = "cpu"
    precision: str = "float32"

    @property
    def dtype(self) -> torch.dtype:
        """The encoder's floating-point type."""
        return PRECISIONS[self.precision]

    @property
    def is_cuda(self) -> bool:
        """Whether the device is a CUDA GPU."""
        return self.device.startswith("cuda")

    @property
    def kernels(self) -> str:
        """The name of the encoder layer's implementation, a key of `kernels.ENCODER_LAYERS`."""
        return "cpu" if self.device == "cpu" else "torch"


def select_backend(device: str = "auto", precision: str = "auto") -> Backend:
    """Resolve ``auto``: CUDA if it is available, and bf16 if the hardware supports it."""
    gpu_count = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    devices = ["auto", "cpu"]
    if gpu_count:
        devices += ["cuda", *(f"cuda:{index}" for index in range(gpu_count))]
    if device.startswith("cuda") and not gpu_count:
        raise EegdriveError(f"torch finds no CUDA device for {device!r}. Use the device 'cpu'.")
    if device not in devices:
        raise build_name_error("device", device, devices)
    if precision not in ("auto", *PRECISIONS):
        raise build_name_error("precision", precision, ["auto", *PRECISIONS])
    if device == "auto":
        device = "cuda" if gpu_count else "cpu"
    if precision == "auto":
        precision = "bf16" if _supports_bf16(device) else "float32"
    return Backend(device, precision)


def _supports_bf16(device: str) -> bool:
    if device != "cpu":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Without these instructions bf16 is emulated, and slower than float32.
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and torch.cpu.get_capabilities()["avx512_bf16"]
