import http.server
import json
import threading

import numpy as np
import pytest
from etils import epath

from data_gen.common.errors import InputError
from data_gen.llm.config import Role, Settings
from data_gen.mining.embeddings import StoredEmbeddings, endpoint_embedder


class Handler(http.server.BaseHTTPRequestHandler):
    """Embeds a text as (its length, 4), and answers out of order."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        rows = [{"index": i, "embedding": [len(t), 4.0]} for i, t in enumerate(body["input"])]
        known = (self.path, body["model"]) == ("/v1/embeddings", "e")
        reply = {"data": rows[::-1]} if known else {"error": self.headers["Authorization"]}
        self.send_response(200 if known else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(json.dumps(reply)))
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


def test_an_endpoints_vectors_are_ordered_scaled_and_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def stored(model):
            role = Role(model=model, base_url=f"http://127.0.0.1:{server.server_port}/v1")
            return StoredEmbeddings(
                endpoint_embedder(role, Settings()), model, epath.Path(tmp_path)
            )

        vectors = stored("e")(["abc", "", "abc"])
        with pytest.raises(InputError, match=r"other at .* gave no embeddings.*Bearer \[key\]"):
            stored("other")(["abc"])
        server.shutdown()
    np.testing.assert_allclose(vectors, [[0.6, 0.8], [0, 1], [0.6, 0.8]], atol=1e-6)
    np.testing.assert_equal(StoredEmbeddings(None, "e", epath.Path(tmp_path))([""]), vectors[1:2])
