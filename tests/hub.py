"""A stand-in for the Hugging Face Hub's datasets, with the routes and fields that huggingface_hub's source uses.

The real Hub has a binary file sent through LFS or Xet. This one asks for it within the commit.
"""

import base64
import hashlib
import json

from aiohttp import web

TOKEN, REPOSITORY = "hf_the-token", "owner/state"


class Hub:
    def __init__(self):
        self.files, self.is_private, self.is_down, self.commits, self.squashes = None, True, False, 0, 0

    async def start(self, stack):
        app = web.Application(middlewares=[self._guard], client_max_size=2**26)
        api = f"/api/datasets/{REPOSITORY}"
        app.router.add_post("/api/repos/create", self._create)
        app.router.add_get(api, self._describe)
        app.router.add_post(f"{api}/preupload/main", self._preupload)
        app.router.add_post(f"{api}/commit/main", self._commit)
        app.router.add_post(f"{api}/super-squash/main", self._squash)
        app.router.add_get(f"/datasets/{REPOSITORY}/resolve/{{revision}}/{{name}}", self._download)
        runner = web.AppRunner(app)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.root = f"http://127.0.0.1:{runner.addresses[0][1]}"
        self.variables = {"HF_ENDPOINT": self.root, "HF_TOKEN": TOKEN, "ROTATOR_STATE_REPO": REPOSITORY}
        return self

    @property
    def _sha(self):
        return f"{self.commits:040x}"

    @web.middleware
    async def _guard(self, request, handler):
        is_owner = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.is_down:
            raise web.HTTPBadRequest  # a 5xx would have the library retry for many seconds
        if request.path == "/api/repos/create":
            if not is_owner:
                raise web.HTTPUnauthorized
        elif self.files is None or not is_owner:
            raise web.HTTPNotFound(headers={"X-Error-Code": "RepoNotFound"})
        return await handler(request)

    async def _create(self, request):
        asked = await request.json()
        if self.files is not None:
            raise web.HTTPConflict
        self.files, self.is_private = (
            {".gitattributes": b""},
            asked.get("private") or asked.get("visibility") == "private",
        )
        return web.json_response({"url": f"{self.root}/datasets/{REPOSITORY}"})

    async def _describe(self, request):
        siblings = [{"rfilename": name} for name in self.files]
        return web.json_response({"id": REPOSITORY, "sha": self._sha, "private": self.is_private, "siblings": siblings})

    async def _preupload(self, request):
        files = (await request.json())["files"]
        return web.json_response(
            {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
        )

    async def _commit(self, request):
        for line in map(json.loads, (await request.read()).splitlines()):
            if line["key"] == "file":
                self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        self.commits += 1
        url = f"{self.root}/datasets/{REPOSITORY}/commit/{self._sha}"
        return web.json_response({"commitUrl": url, "commitOid": self._sha})

    async def _squash(self, request):
        self.squashes += 1
        return web.json_response({})

    async def _download(self, request):
        content = self.files[request.match_info["name"]]
        headers = {"X-Repo-Commit": self._sha, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        return web.Response(body=content, headers=headers)
