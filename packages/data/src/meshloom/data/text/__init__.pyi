from .dataset.inspection import inspect_data as inspect_data
from .dataset.load import TextSource as TextSource, load_data as load_data, prepare as prepare
from .options import TextOptions as TextOptions
from .tokenize.tokenizer import load_tokenizer as load_tokenizer
