"""Arguments: Triton's HTTP and gRPC addresses."""

import asyncio
import sys

import numpy as np
from pytriton.client import AsyncioModelClient, DecoupledModelClient, ModelClient

images = np.random.default_rng(0).integers(0, 256, (8, 200, 300, 3), np.uint8)
urls = f"http://{sys.argv[1]}", f"grpc://{sys.argv[2]}"


async def infer_with_asyncio(url):
    async with AsyncioModelClient(url, "image_sum") as client:
        print(await client.infer_batch(images))


for url in urls:
    with ModelClient(url, "image_sum") as client:
        print(client.infer_batch(IMAGES=images), client.infer_sample(images[0]))
    asyncio.run(infer_with_asyncio(url))
with DecoupledModelClient(urls[1], "repeat") as client:
    print(list(client.infer_sample(COUNT=np.array([3], np.int32))))
