-- The first of the four parts of one script: clock.lua, windows.lua, usage.lua, commit.lua.
-- ARGV[1] is the prefix of every key, ARGV[2] a batch (see redis.py), and the rest its segments' texts.
-- Times are epoch seconds.
local prefix = ARGV[1]
local batch = cjson.decode(ARGV[2])

local function whole(number)
  return string.format('%.0f', number)
end

-- Redis's time, plus a `lead` that makes up for any step back of its clock and then wears off. A step
-- shows against the `latest` time given out, or against the least that the sender knows it to be by now.
local function keep_time()
  local key = prefix .. 'clock'
  local time = redis.call('TIME')
  local system = tonumber(time[1]) + tonumber(time[2]) / 1000000
  local saved = redis.call('HMGET', key, 'latest', 'lead')
  local latest, lead = tonumber(saved[1]) or 0, tonumber(saved[2]) or 0
  local least = math.max(latest, batch.not_before)
  if system + lead < least - 0.25 then
    lead = least - system
  else
    lead = math.max(lead - batch.slew * math.max(system + lead - latest, 0), 0)
  end
  redis.call('HSET', key, 'latest', string.format('%.6f', system + lead), 'lead', string.format('%.6f', lead))
  return system + lead
end

local now = keep_time()
