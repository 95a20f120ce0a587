"""FlashInfer's FP8 block-scale MoE and its autotuner, on any device."""

from topkern._tuning.runner_types import (
    ConstraintSpec,
    DynamicTensorSpec,
    OptimizationProfile,
    TunableRunner,
    TuningConfig,
)
from topkern.compat.flashinfer._moe import trtllm_fp8_block_scale_moe, trtllm_fp8_block_scale_routed_moe
from topkern.compat.flashinfer._tuner import AutoTuner, autotune

__all__ = [
    "AutoTuner",
    "ConstraintSpec",
    "DynamicTensorSpec",
    "OptimizationProfile",
    "TunableRunner",
    "TuningConfig",
    "autotune",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
]
