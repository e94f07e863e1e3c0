import bz2
import gzip
import lzma
from compression import zstd

import pytest

from picket.training.core.errors import InputError, LimitError
from picket.training.data.sources import EXPANSION_ALLOWANCE_BYTES, Source, iter_documents

CONTENT = b"".join(b"%d,tcp\n" % number for number in range(20_000))
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd.compress]


def read_documents(content):
    documents = iter_documents(Source.from_bytes("flows", content))
    return [document.stream.read() for document in documents]


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
def test_compressed_source_is_decompressed(compress):
    assert read_documents(compress(CONTENT)) == [CONTENT]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_truncated_source_is_rejected(compress):
    with pytest.raises(InputError) as raised:
        read_documents(compress(CONTENT)[:-30])
    assert raised.value.code == "unreadable_source"


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_decompression_bomb_is_rejected(compress):
    with pytest.raises(LimitError) as raised:
        read_documents(compress(bytes(EXPANSION_ALLOWANCE_BYTES + 1)))
    assert raised.value.code == "decompression_bomb"
