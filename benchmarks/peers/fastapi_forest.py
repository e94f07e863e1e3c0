"""Serves the ONNX forest with FastAPI and pydantic. /empty measures the framework alone."""

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from onnx_forest import METADATA, NUMERIC_FEATURES, Forest
from pydantic import BaseModel, create_model

Record = create_model(
    "Record", **dict.fromkeys(NUMERIC_FEATURES, float), **dict.fromkeys(METADATA["categories"], str)
)


class Batch(BaseModel):
    records: list[Record]


app = FastAPI()
forest = Forest()


@app.post("/classify")
async def classify_records(batch: Batch):
    return JSONResponse(forest.classify_records([vars(record) for record in batch.records]))


@app.post("/empty")
async def return_empty_object():
    return {}
