"""An OpenAI-compatible server on loopback, whose replies a test scripts."""

import asyncio
import json
import threading
from types import SimpleNamespace

from aiohttp import web

from gpu_worker.runtime.upstream.availability import TEST_REQUESTS
from tests.support.servers import free_port
from tests.support.waiting import eventually

REMOTE = "org/remote"
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}


def completion(message, finish_reason="stop", **fields):
    message = {"role": "assistant"} | ({"content": message} if type(message) is str else message)
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    head = {"id": "theirs", "object": "chat.completion", "created": 1, "model": REMOTE}
    return head | {"choices": [choice], "usage": USAGE} | fields


def chunk(delta, finish_reason=None, index=0, **fields):
    delta = {"content": delta} if type(delta) is str else delta
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason, **fields}]}


END = [chunk({}, "stop"), {"choices": [], "usage": USAGE}, "[DONE]"]


def error(status, message="No.", headers=None, **fields):
    body = {"error": {"message": message, "code": status} | fields}
    return web.json_response(body, status=status, headers=headers)


class Call(SimpleNamespace):
    """One request that the server has received."""

    @property
    def text(self):
        return self.body["messages"][-1]["content"]

    @property
    def is_test(self):
        body = {name: value for name, value in self.body.items() if name != "model"}
        return (self.path, body) in TEST_REQUESTS

    async def stream(self, *events):
        """Send server-sent events. An event may also be something to await."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.request)
        for event in events:
            if asyncio.iscoroutine(event):
                await event
            else:
                data = event if type(event) is str else json.dumps(event)
                await response.write(f"data: {data}\r\n\r\n".encode())
        return response


async def echo(call):
    if call.path == "/v1/embeddings":
        data = [{"object": "embedding", "index": 0, "embedding": [0.5, 1.5]}]
        return {"object": "list", "model": REMOTE, "data": data, "usage": {"prompt_tokens": 2}}
    if call.path == "/v1/completions":
        return completion("", choices=[{"index": 0, "text": "!", "finish_reason": "stop"}])
    if call.body.get("stream"):
        return await call.stream(chunk("Re: "), chunk(str(call.text)), *END)
    return completion(f"Re: {call.text}")


def always(reply):
    async def script(_):
        return reply

    return script


def only_for(text, script):
    return lambda call: script(call) if call.text == text else echo(call)


def replying(make_reply):
    """Return a script that builds a new reply each time, because aiohttp can send one only once."""

    async def script(_=None):
        return make_reply()

    return script


async def hang(_=None):
    await asyncio.Event().wait()


def reason_of(client, containing):
    def shown():
        (worker,) = client.get("/v1/workers").json()["data"]
        return containing in (worker["unready_reason"] or "") and worker

    worker = eventually(shown)
    assert worker["slots"] == 0
    return worker["unready_reason"]


def waiting(client, job):
    """Wait until the job is queued with no attempt counted against it."""
    eventually(lambda: ((now := client.job(job))["status"], now["attempts"]) == ("queued", 0))


async def until(event):
    """Wait for a `threading.Event`, which the test's own thread sets."""
    while not event.is_set():
        await asyncio.sleep(0.005)


class ScriptedServer:
    """`script` is an async function from a Call to a dict or an aiohttp response."""

    def __init__(self):
        self.script, self.key = echo, None
        self.models = [{"id": REMOTE}]
        self.pages = {}  # These async functions answer GET requests, by path.
        self.received, self.most_open = [], 0
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._loop, self._runner = asyncio.new_event_loop(), None
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    @property
    def calls(self):
        """Return the requests that were made for jobs."""
        return [call for call in self.received if not call.is_test]

    @property
    def open(self):
        return [call for call in self.calls if call.is_open]

    def start(self):
        async def start():
            app = web.Application(client_max_size=2**24)
            app.router.add_route("*", "/{path:.*}", self._handle)
            self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def stop(self):
        if runner := self._runner:
            self._runner = None
            asyncio.run_coroutine_threadsafe(runner.cleanup(), self._loop).result()

    async def _handle(self, request):
        if request.path in self.pages:
            return await self.pages[request.path]()
        if request.path == "/v1/models":
            return web.json_response({"data": self.models})
        if request.method != "POST" or request.path not in dict(TEST_REQUESTS):
            return error(404)
        given = request.headers.get("Authorization")
        if self.key and given != f"Bearer {self.key}":
            return error(401, f"Wrong key: {given}")
        call = Call(request=request, path=request.path, body=await request.json(), is_open=True)
        self.received.append(call)
        self.most_open = max(self.most_open, len(self.open))
        try:
            reply = await self.script(call)
        finally:
            call.is_open = False
        return web.json_response(reply) if isinstance(reply, dict) else reply

    def __enter__(self):
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
