-- Send for a while, wait for the answers still due, then print: right, wrong, seconds.
-- Stopping dead, as wrk does, would not credit a slow gateway for the work it had begun.
local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } moment; int clock_gettime(int, moment *);")
local moment = ffi.new("moment")
local function now()
  ffi.C.clock_gettime(1, moment)
  return tonumber(moment.s) + tonumber(moment.ns) / 1e9
end

local seconds, before, after, needle, times, ending, began
local sent, right, wrong = -1, 0, 0 -- wrk asks for one request only to inspect it

function init(args)
  seconds, needle, times, ending = tonumber(args[1]), args[3], tonumber(args[4]), args[5]
  -- A serial number replaces the @@ in the body, so that no cache can answer.
  before, after = wrk.format("POST", nil, nil, (args[2]:gsub("@@", "@@@@@@@@"))):match("^(.-)@+(.*)$")
end

function request()
  if sent == 0 then began = now() end
  if sent > 0 and now() - began > seconds then return "" end
  sent = sent + 1
  return before .. string.format("%08d", sent) .. after
end

local function is_right(status, body)
  local found, at = -1, 0
  while at do
    found, at = found + 1, select(2, body:find(needle, at + 1, true))
  end
  return status == 200 and found == times and body:find(ending, -#ending - 2, true)
end

function response(status, _, body)
  if is_right(status, body or "") then
    right = right + 1
  else
    wrong = wrong + 1
    if wrong == 1 then io.stderr:write("  wrong answer: ", status, " ", (body or ""):sub(1, 300), "\n") end
  end
  if right + wrong == sent and now() - began > seconds then
    print("counted", right, wrong, now() - began)
    os.exit(0)
  end
end
