"""FlashInfer's FP8 block-scale MoE and its autotuner, on any device."""

from topkern._tuning.runner_keys import round_to_nearest_bucket
from topkern._tuning.runner_types import (
    ConstraintSpec,
    DynamicTensorSpec,
    OptimizationProfile,
    TunableRunner,
    TuningConfig,
)
from topkern.compat.flashinfer._buckets import (
    get_hybrid_num_tokens_buckets,
    last_positive_power_of_2,
    make_bucket_mapper,
    make_hybrid_bucket_mapper,
    map_to_hybrid_bucket,
    map_to_hybrid_bucket_uncapped,
    nearest_in_buckets,
    next_positive_power_of_2,
)
from topkern.compat.flashinfer._enums import ActivationType, Fp8QuantizationType, RoutingMethodType, WeightLayout
from topkern.compat.flashinfer._moe import trtllm_fp8_block_scale_moe, trtllm_fp8_block_scale_routed_moe
from topkern.compat.flashinfer._tuner import AutoTuner, autotune

__all__ = [
    "ActivationType",
    "AutoTuner",
    "ConstraintSpec",
    "DynamicTensorSpec",
    "Fp8QuantizationType",
    "OptimizationProfile",
    "RoutingMethodType",
    "TunableRunner",
    "TuningConfig",
    "WeightLayout",
    "autotune",
    "get_hybrid_num_tokens_buckets",
    "last_positive_power_of_2",
    "make_bucket_mapper",
    "make_hybrid_bucket_mapper",
    "map_to_hybrid_bucket",
    "map_to_hybrid_bucket_uncapped",
    "nearest_in_buckets",
    "next_positive_power_of_2",
    "round_to_nearest_bucket",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
]
