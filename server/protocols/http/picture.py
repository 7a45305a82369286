"""The page's own route: a file as the server sees it, which a browser may not show or may turn."""

import asyncio
from io import BytesIO

from aiohttp import web
from PIL import Image

from ssdserve.calls.pillow_pixels import turned
from ssdserve.errors import invalid
from ssdserve.preprocess.pillow.image import HostImage
from ssdserve.server.frontend.service import Service
from ssdserve.server.protocols.http.uploads import Uploads

_LONGEST_SIDE = 4096


class PictureApi:
    def __init__(self, service: Service, uploads: Uploads) -> None:
        self._service = service
        self._uploads = uploads

    async def picture(self, request: web.Request) -> web.Response:
        images = (await self._uploads.read(request)).images
        if len(images) != 1 or not isinstance(data := images[0].content, bytes):
            raise invalid("send one file")
        async with self._service.decoded(data) as image:
            return web.Response(
                body=await asyncio.to_thread(_jpeg, image), content_type="image/jpeg"
            )


def _jpeg(image: HostImage) -> bytes:
    picture = Image.fromarray(image.pixels)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.BILINEAR)
    file = BytesIO()
    turned(picture, image.orientation).save(file, "JPEG", quality=90, subsampling="4:4:4")
    return file.getvalue()
