"""Inspection of HTTP responses."""


def get_comparable_parts(response):
    """Return the status, the headers and the body, ignoring the value of the request id."""
    headers = dict(response.headers)
    del headers["x-request-id"]
    return response.status_code, headers, response.content


def count_worker_processes(responses):
    """Return the number of server processes that sent `responses`, from the request id prefixes."""
    return len({response.headers["x-request-id"].partition("-")[0] for response in responses})
