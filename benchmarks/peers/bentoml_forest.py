"""Serves the ONNX forest with BentoML."""

import bentoml
from onnx_forest import Forest


@bentoml.service(workers=1, logging={"access": {"enabled": False}})
class Service:
    def __init__(self):
        self.forest = Forest()

    @bentoml.api(route="/classify")
    async def classify_records(self, records: list[dict]) -> dict:
        return self.forest.classify_records(records)
