"""serve.py MODEL: a transformers server that knows nothing of ckptd. It prints its address.

GET /?prompt=TOKEN&tokens=N gives the N tokens that follow that one.
"""

from __future__ import annotations

import http.server
import sys
import urllib.parse

import torch
from transformers import AutoModelForCausalLM


def main(folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cuda")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
            prompt, count = torch.tensor([[int(query["prompt"])]]).cuda(), int(query["tokens"])
            tokens = model.generate(
                prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0
            )
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(tokens[0, 1:].tolist()).encode())

        def log_message(self, *_: object) -> None:
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(sys.argv[1])
