-- A wrk script that POSTs the bodies in a file in round-robin order.
-- In the file, each body follows a line that gives its length in bytes.
local requests, index = {}, 0

function init(arguments)
  local file = assert(io.open(arguments[1], "rb"))
  for length in file:lines() do
    requests[#requests + 1] = wrk.format("POST", nil, nil, file:read(tonumber(length)))
  end
end

function request()
  index = index % #requests + 1
  return requests[index]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"rate": %f, "p99_ms": %f, "failures": %d}',
    summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
