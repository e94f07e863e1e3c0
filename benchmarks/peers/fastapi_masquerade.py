"""A CountVectorizer and a OneClassSVM for each of Schonlau's users, behind plain FastAPI."""

import os
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import OneClassSVM


class Block(BaseModel):
    commands: list[str]


def fit_pipeline(history_path):
    commands = history_path.read_text().split()[:5000]
    blocks = [commands[start : start + 100] for start in range(0, len(commands), 100)]
    vectoriser = CountVectorizer(analyzer=list, binary=True)
    return make_pipeline(vectoriser, OneClassSVM(kernel="linear")).fit(blocks)


app = FastAPI()
pipelines = {file.name: fit_pipeline(file) for file in Path(os.environ["SCHONLAU"]).glob("User*")}


@app.post("/masquerade/{user}")
async def score_block(user: str, block: Block):
    score = -float(pipelines[user].decision_function([block.commands])[0])
    return JSONResponse({"user": user, "score": score, "masquerade": score > 0})
