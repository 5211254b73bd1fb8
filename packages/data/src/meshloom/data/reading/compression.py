"""The codecs with which other libraries compress whole shards."""

import bz2
import gzip
import io
import zlib
from collections.abc import Callable

from meshloom.data.errors import CorruptDataError
from meshloom.data.format.shardfile import Bytes

CODECS = ("br", "bz2", "gz", "snappy", "zstd")
_STREAMS: dict[str, Callable[[io.BytesIO], io.BufferedIOBase]] = {"bz2": bz2.open, "gz": gzip.open}


def decompressed(data: Bytes, codec: str, limit: int) -> bytes:
    """Return at most `limit` bytes. For the codecs other than bz2 and gz, that is the size."""
    import pyarrow as pa

    try:
        if codec in _STREAMS:
            content = io.BytesIO()  # It hands its bytes over without a copy.
            with _STREAMS[codec](io.BytesIO(data)) as stream:
                while piece := stream.read(1 << 20):
                    content.write(piece)
                    if content.tell() > limit:
                        raise CorruptDataError(f"it expands to more than {limit:,} bytes")
            return content.getvalue()
        name = "brotli" if codec == "br" else codec
        return bytes(pa.decompress(data, limit, name, asbytes=True))
    except (OSError, EOFError, MemoryError, OverflowError, zlib.error, pa.ArrowException) as error:
        raise CorruptDataError(f"it cannot be decompressed ({error})") from None
