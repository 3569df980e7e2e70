"""Decodes a picture's file, and brings it to the sizes that a tower takes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from wherry.errors import RequestError
from wherry.models.vision.tower import Layout, Size

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_ORIENTATION, _SIDEWAYS = 0x112, (5, 6, 7, 8)
# Rows by columns by colours.
View = NDArray[np.uint8]


def checked_size(data: bytes) -> Size:
    """The size of the upright picture. All of the file is read, so that a broken one raises."""
    with _opened(data) as picture:
        width, height = picture.size
        # A JPEG can be read at an eighth of its size.
        picture.draft(None, (1, 1))
        picture.load()
        is_sideways = picture.getexif().get(_ORIENTATION) in _SIDEWAYS
    return (height, width) if is_sideways else (width, height)


def views(data: bytes, layout: Layout, resample: int) -> Iterator[View]:
    with _opened(data) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        whole = _on_white(picture)
        for size in layout.sizes:
            whole = whole.resize(size, resample)
    if side := layout.tile:
        for top in range(0, whole.height, side):
            for left in range(0, whole.width, side):
                yield np.asarray(whole.crop((left, top, left + side, top + side)))
        whole = whole.resize((side, side), resample)
    yield np.asarray(whole)


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits of grey to 8, and not scale them.
        deep = np.asarray(picture)
        is_clear = deep == picture.info.get("transparency", -1)
        picture = Image.fromarray(np.where(is_clear, 255, deep >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    too_large = RequestError(f"a picture has over {MAX_PIXELS:,} pixels; scale it down")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            yield picture
    except RequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise RequestError("a picture is not PNG, JPEG, WebP or GIF; save it as one") from None
    except Exception as error:  # Each of Pillow's decoders has its own kinds of error.
        raise RequestError(f"a picture is broken ({error}); send its whole file") from None
