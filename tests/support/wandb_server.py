"""As much of wandb's server as its real client needs to resume and rewind one run. It can refuse the rewind."""

import contextlib
import gzip
import http.server
import json
import re
import threading


class WandbServer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.histories, self.configs, self.rewinds = {}, {}, []
        self.allows_rewind, self.is_alive = True, False

    def answer(self, operation, variables):
        name = variables.get("name") or variables.get("runName")
        project = {"id": "p", "name": "lockstep", "entity": {"id": "e", "name": "team"}}
        if operation == "RunResumeStatus":
            return {"data": {"model": {**project, "bucket": self._status(name) if name in self.histories else None}}}
        if operation == "RewindRun":
            self.rewinds.append(variables["metricValue"])
            if self.is_alive or not self.allows_rewind:
                return {"data": {"rewindRun": None}, "errors": [{"message": "cannot rewind this run"}]}
            self.histories[name] = [row for row in self.histories[name] if row["_step"] <= variables["metricValue"]]
            return {"data": {"rewindRun": {"rewoundRun": {**self._status(name), "project": project}}}}
        if operation == "UpsertBucket":
            name = name or variables["id"]
            self.histories.setdefault(name, [])
            self.configs[name] = variables.get("config") or self.configs.get(name)
            return {"data": {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}}
        if operation == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/upload"} for file in variables["files"]]
            return {"data": {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files}}}
        return {"data": {"viewer": {"id": "v", "entity": "team", "username": "user", "teams": {"edges": []}}}}

    def _status(self, name):
        history = self.histories[name]
        return {
            "id": name,
            "name": name,
            "config": "{}",
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": json.dumps(history[-1] if history else {}),
            "historyTail": json.dumps([json.dumps(row) for row in history[-1:]]),
            "eventsTail": "[]",
            "historyLineCount": len(history),
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        data, reply = self.rfile.read(int(self.headers["Content-Length"])), {}
        if self.headers.get("Content-Encoding") == "gzip":
            data = gzip.decompress(data)
        if self.path == "/graphql":
            body = json.loads(data)
            operation = re.search(r"(?:query|mutation) (\w+)", body["query"])[1]
            reply = self.server.answer(operation, body.get("variables") or {})
        elif self.path.endswith("/file_stream"):
            body = json.loads(data)
            lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.histories[self.path.split("/")[-2]] += map(json.loads, lines)
            self.server.is_alive = not body.get("complete")
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def wandb_server():
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
