import pytest

from topkern._ops.mla import reference
from topkern._ops.mla.cases import SparseDecode
from topkern._testing.case import Sampler


def test_an_unknown_format_is_not_read_as_a_known_one():
    inputs = SparseDecode(batch=1, topk=4, heads=1, d_qk=512, cache_format="dsv4").inputs(Sampler("cpu"))
    with pytest.raises(ValueError, match="cannot decode the cache_format 'dsv5'"):
        reference.sparse_mla_decode(**inputs | {"cache_format": "dsv5"})
