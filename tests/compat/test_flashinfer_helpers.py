"""FlashInfer's enums and bucket helpers. The expected values are those of FlashInfer 0.7.8."""

import pytest

from topkern.compat import flashinfer as fi


def test_enums_have_flashinfers_numbers():
    assert fi.RoutingMethodType.DeepSeekV3 == fi.WeightLayout.BlockMajorK == fi.Fp8QuantizationType.MxFp8 == 2
    assert [kind for kind in fi.ActivationType if kind.is_gated] == [3, 4, 5, 7, 8, 10, 13]


def test_hybrid_buckets():
    assert fi.get_hybrid_num_tokens_buckets(20) == (1, 2, 4, 8, 16, 20)
    assert fi.get_hybrid_num_tokens_buckets(9000, 96) == (
        *(96, 192, 512, 768, 1024, 1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096, 8192, 9000),
    )
    sizes = 0, 3, 256, 257, 2049, 4097, 8193
    assert [fi.map_to_hybrid_bucket_uncapped(size) for size in sizes] == [1, 4, 256, 512, 2560, 8192, 16384]
    assert list(map(fi.make_hybrid_bucket_mapper(3000), sizes)) == [1, 4, 256, 512, 2560, 3000, 3000]
    assert fi.make_hybrid_bucket_mapper(3000) is fi.make_hybrid_bucket_mapper(3000)


def test_rounding_to_given_buckets():
    sizes = 5, 100, 350, 2000
    assert list(map(fi.make_bucket_mapper((500, 100, 200)), sizes)) == [100, 100, 200, 500]
    assert [fi.round_to_nearest_bucket(size, [100, 200, 500], True) for size in sizes] == [100, 100, 500, 500]
    assert [fi.nearest_in_buckets(size, [16, 1024]) for size in sizes] == [16, 128, 512, 1024]
    assert [(fi.last_positive_power_of_2(n), fi.next_positive_power_of_2(n)) for n in (0, 8, 9)] == [
        *((0, 1), (8, 8), (8, 16)),
    ]
    with pytest.raises(ValueError, match="at least one size"):
        fi.make_bucket_mapper(())
