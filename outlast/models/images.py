"""Making an image small enough for Anthropic's Messages API.

The server refuses a request with one image that is too large. It refuses every later request too, since the
image stays in the conversation. So images are shrunk from the first request on, and always to the same bytes.
"""

from base64 import b64decode, b64encode
from io import BytesIO
from weakref import WeakKeyDictionary

from outlast.core.conversation import Image
from outlast.core.media import Media

MAX_SIDE = 2000
"""The longest side, in pixels. The server allows more only while a request has at most 20 images."""
MAX_BASE64 = 5 * 2**20
_MAX_PIXELS = 80_000_000
"""A small file can claim any size, and decoding it takes four bytes for each pixel."""

_fitted: WeakKeyDictionary[Image | Media, Image | None] = WeakKeyDictionary()
"""Each result is kept for as long as a conversation holds the original."""


def fitted(image: Image | Media) -> Image | None:
    """The image as it can be sent, or None if it is too large and cannot be shrunk.

    The first call for an image blocks. Later calls use the cached result.
    """
    try:
        return _fitted[image]
    except KeyError:
        return _fitted.setdefault(image, _fit(image))


def _fit(image: Image | Media) -> Image | None:
    import PIL.Image
    import PIL.ImageOps

    is_too_large = len(image.base64) > MAX_BASE64
    try:
        picture = PIL.Image.open(BytesIO(b64decode(image.base64)), formats=("PNG", "JPEG", "GIF", "WEBP"))
        is_too_large |= max(picture.size) > MAX_SIDE
        if is_too_large and picture.width * picture.height <= _MAX_PIXELS:
            small = PIL.ImageOps.exif_transpose(picture).convert("RGBA")
            small.thumbnail((MAX_SIDE, MAX_SIDE))
            # PNG keeps the text of a screenshot sharp. WebP is for photographs, which are too large as PNG.
            for format in ("png", "webp"):
                small.save(file := BytesIO(), format)
                if len(data := b64encode(file.getvalue()).decode()) <= MAX_BASE64:
                    return Image(media_type=f"image/{format}", base64=data)
    except PIL.Image.DecompressionBombError:
        return None
    except (OSError, ValueError, SyntaxError):
        pass  # The server decides about a broken image that is not known to be too large.
    return None if is_too_large else Image(media_type=image.media_type, base64=image.base64)
