"""The compression methods: their specs, and their encoders and decoders in torch."""

from hvd_sparse.codecs.chunked import CHUNK_VALUES, ChunkSpec, Place
from hvd_sparse.codecs.custom import Codec
from hvd_sparse.codecs.none import Uncompressed
from hvd_sparse.codecs.parse import parse_spec
from hvd_sparse.codecs.spec import Spec

__all__ = ["CHUNK_VALUES", "ChunkSpec", "Codec", "Place", "Spec", "Uncompressed", "parse_spec"]
