-- The first of the four parts of one script: prelude.lua, windows.lua, usage.lua, commit.lua.
-- ARGV[1] is the prefix of every key, ARGV[2] a batch (see redis.py), and the rest its segments' texts.
-- Times are epoch seconds.
local prefix = ARGV[1]
local batch = cjson.decode(ARGV[2])

local function whole(number)
  return string.format('%.0f', number)
end

local function has_failed(reply)
  return type(reply) == 'table' and reply.err ~= nil
end

-- Returns Redis's time, but never less than an earlier result or than the sender's lower bound, `not_before`.
local function read_clock()
  local time = redis.pcall('TIME') -- if the ACL forbids TIME, the sender's clock is used instead
  local system = has_failed(time) and batch.now or tonumber(time[1]) + tonumber(time[2]) / 1000000
  return math.max(system, tonumber(redis.call('HGET', prefix .. 'clock', 'latest')) or 0, batch.not_before)
end

local now = read_clock()

-- Drops the older half of the history, up to about 1,000 segments. The first DEL runs even if there is no history:
-- once a script has deleted, Redis lets it go on to write although memory is full.
local function drop_old_history()
  local index = prefix .. 'history:v1'
  redis.call('DEL', index .. ':0')
  local older = math.min(math.floor(redis.call('ZCARD', index) / 2), 1000)
  for _, number in ipairs(redis.call('ZRANGE', index, 0, whole(older))) do
    redis.call('DEL', index .. ':' .. number)
    redis.call('ZREM', index, number)
  end
end

local is_full = has_failed(redis.pcall('HSET', prefix .. 'clock', 'latest', string.format('%.6f', now)))
if is_full then
  drop_old_history()
  redis.call('HSET', prefix .. 'clock', 'latest', string.format('%.6f', now))
end

-- Redis's `volatile` policies evict only keys that have an expiry. So a key that must last five minutes or more gets
-- none. Its deadline goes into the sorted set `kept` instead, and sweep_kept deletes it when that has passed.
local kept, deadline_set = prefix .. 'kept', {}

local function keep_until(key, time)
  if deadline_set[key] == time then return end
  deadline_set[key] = time
  if time < now + 300 then
    redis.call('EXPIREAT', key, whole(time))
    redis.call('ZREM', kept, key)
  else
    redis.call('PERSIST', key)
    redis.call('ZADD', kept, whole(time), key)
  end
end

local function sweep_kept()
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', kept, 0, whole(now), 'LIMIT', 0, 100)) do
    redis.call('DEL', key)
    redis.call('ZREM', kept, key)
  end
end
