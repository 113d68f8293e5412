-- The first of the four parts of one script: clock.lua, windows.lua, usage.lua, commit.lua.
-- ARGV[1] is the prefix of every key, ARGV[2] a batch (see redis.py), and the rest its segments' texts.
-- Times are epoch seconds.
local prefix = ARGV[1]
local batch = cjson.decode(ARGV[2])

local function whole(number)
  return string.format('%.0f', number)
end

-- Returns Redis's time, but never less than it has returned before, or than the sender knows it to be by now.
local function keep_time()
  local key, time = prefix .. 'clock', redis.call('TIME')
  local system = tonumber(time[1]) + tonumber(time[2]) / 1000000
  local latest = math.max(system, tonumber(redis.call('HGET', key, 'latest')) or 0, batch.not_before)
  redis.call('HSET', key, 'latest', string.format('%.6f', latest))
  return latest
end

local now = keep_time()
