"""Serves the ONNX forest with LitServe."""

import sys

import litserve
from onnx_forest import Forest


class Api(litserve.LitAPI):
    def setup(self, device):
        self.forest = Forest()

    def decode_request(self, request):
        return request["records"]

    def predict(self, records):
        return self.forest.classify_records(records)


if __name__ == "__main__":
    server = litserve.LitServer(Api(api_path="/classify"), accelerator="cpu", timeout=False)
    server.run(
        host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", generate_client_file=False
    )
