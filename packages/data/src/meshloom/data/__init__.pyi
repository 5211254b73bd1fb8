from .errors import DataError as DataError
from .litdata_options import TokensLoader as TokensLoader
from .reading.reader import ShardReader as ShardReader
from .reading.verify import Verification as Verification, verify as verify
from .storage.cleanup import cache_usage as cache_usage, clear_cache as clear_cache
from .storage.files import fetch_file as fetch_file
from .streaming.combined import CombinedStreamingDataset as CombinedStreamingDataset
from .streaming.dataset import (
    StreamingDataset as StreamingDataset,
    train_test_split as train_test_split,
)
from .streaming.loader import StreamingDataLoader as StreamingDataLoader
from .streaming.parallel import ParallelStreamingDataset as ParallelStreamingDataset
from .writing.cache import Cache as Cache
from .writing.convert import convert as convert
from .writing.optimize import optimize as optimize
from .writing.writer import ShardWriter as ShardWriter
