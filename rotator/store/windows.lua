-- Shared by confirm.lua and sync.lua; pool/window.py has the same arithmetic. Times are epoch seconds.
-- A window is a hash of buckets (expiry: amount), with their `total` and the `next` expiry.
local prefix = ARGV[1]
local time = redis.call('TIME')
local now = tonumber(time[1]) + tonumber(time[2]) / 1000000

local function whole(number)
  return string.format('%.0f', number)
end

-- What the window holds now and when its first bucket expires (0: it has none).
local function read_window(key)
  local head = redis.call('HMGET', key, 'total', 'next')
  local total, first = tonumber(head[1]) or 0, tonumber(head[2]) or 0
  if first == 0 or first > now then
    return total, first
  end
  total, first = 0, 0
  local fields = redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    local expiry = tonumber(fields[i])
    if expiry and expiry <= now then
      redis.call('HDEL', key, fields[i])
    elseif expiry then
      total = total + tonumber(fields[i + 1])
      if first == 0 or expiry < first then first = expiry end
    end
  end
  redis.call('HSET', key, 'total', whole(total), 'next', whole(first))
  return total, first
end

local function add_to_window(key, first, expiry, amount)
  redis.call('HINCRBY', key, 'total', whole(amount))
  if redis.call('HINCRBY', key, whole(expiry), whole(amount)) == amount then
    if first == 0 or expiry < first then redis.call('HSET', key, 'next', whole(expiry)) end
    redis.call('EXPIREAT', key, whole(expiry + 120))
  end
end
