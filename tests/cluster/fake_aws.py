"""The two replies of AWS that cluster.yaml needs: an SSM parameter, and a spot notice. Files in the home decide."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT = 4566


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, text):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_POST(self):
        if (parameter := Path.home() / "parameter").exists():
            self.reply(200, json.dumps({"Parameter": {"Value": parameter.read_text()}}))
        else:
            self.reply(400, json.dumps({"__type": "ParameterNotFound"}))

    def do_PUT(self):
        self.reply(200, "token")

    def do_GET(self):
        has_notice = (Path.home() / f"notice-{self.client_address[0]}").exists()
        is_asked = self.path == "/latest/meta-data/spot/instance-action" and self.headers["X-aws-ec2-metadata-token"]
        self.reply(200 if has_notice and is_asked else 404, "{}")


if __name__ == "__main__":
    ThreadingHTTPServer(("", PORT), Handler).serve_forever()
