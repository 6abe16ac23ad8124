"""What vLLM calls in each of its processes. It finds `register` through the wheel's entry point."""

from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader import register_model_loader

from .loader import Loader


def register() -> None:
    register_model_loader("ckptd")(Loader)
    WeightTransferEngineFactory.register_engine("ckptd", f"{__package__}.engine", "Engine")
