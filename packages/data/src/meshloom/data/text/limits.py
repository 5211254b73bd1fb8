"""The limits on users' data. Input past one is refused before it costs much time or memory."""

MAX_ROW_CHARS = 16 * 2**20
MAX_NESTING = 64
MAX_MESSAGES = 2_000
MAX_IMAGES = 256
MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 64 * 2**20
MAX_WORKBOOK_BYTES = 2**30
MAX_EXPANSION = 250
MAX_EXPANSION_FROM_BYTES = 2**28
MAX_TEMPLATE_BYTES = 2**20
MAX_RENDER_SECONDS = 10.0
MAX_RENDERED_CHARS = 4 * MAX_ROW_CHARS

ROW_TOO_LARGE = (
    f"the row is larger than the limit of {MAX_ROW_CHARS // 2**20} Mi characters; split it, "
    "or save long text as a .txt file"
)
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels; flatten it"
