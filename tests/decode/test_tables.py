import pytest

from dgpuread.decode.scratch import TABLES
from dgpuread.parquet.format import Codec, Encoding, PageType, Physical


@pytest.mark.parametrize("names", [Codec, Encoding, PageType, Physical])
def test_kernels_number_the_format_as_python_does(names):
    assert {name.name: TABLES.constant(name.name) for name in names} == {name.name: name.value for name in names}
