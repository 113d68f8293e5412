-- The windows of declared limits; counters.py has the same arithmetic.
-- A window is a hash of buckets (expiry: amount), with their `total` and the `next` expiry.

-- Drops the buckets that have expired, and returns the total and first expiry of the rest.
local function recount(key)
  local total, first = 0, 0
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
  if first == 0 then
    redis.call('DEL', key)
  else
    redis.call('HSET', key, 'total', whole(total), 'next', whole(first))
  end
  return total, first
end

local windows = {} -- by name: each is read once, however many calls claim from it

local function window_named(name)
  if not windows[name] then
    local key = prefix .. 'window:' .. name
    local head = redis.call('HMGET', key, 'total', 'next')
    local total, first = tonumber(head[1]) or 0, tonumber(head[2]) or 0
    if first ~= 0 and first <= now then total, first = recount(key) end
    windows[name] = {key = key, total = total, first = first}
  end
  return windows[name]
end

local function add(window, expiry, amount)
  if amount == 0 or expiry <= now then return end
  local held = redis.call('HINCRBY', window.key, whole(expiry), whole(amount))
  if held <= 0 then
    redis.call('HDEL', window.key, whole(expiry))
    window.total, window.first = recount(window.key)
    return
  end
  window.total = redis.call('HINCRBY', window.key, 'total', whole(amount))
  if held == amount then -- a new bucket
    if window.first == 0 or expiry < window.first then
      window.first = expiry
      redis.call('HSET', window.key, 'next', whole(expiry))
    end
    redis.call('EXPIREAT', window.key, whole(expiry + 120))
  end
end

local function raise_to(window, expiry, floor)
  local held = tonumber(redis.call('HGET', window.key, whole(expiry))) or 0
  add(window, expiry, math.max(floor - held, 0))
end

-- A call gets all of its claims or none. Returns 1 or 0, and the level of each claim's window.
local function rule(claims)
  local granted, levels = 1, {}
  for _, claim in ipairs(claims) do
    local window = window_named(claim.window)
    if window.first == 0 then add(window, claim.expiry, claim.known) end
    if claim.amount > 0 and window.total + claim.amount > claim.limit then granted = 0 end
  end
  for i, claim in ipairs(claims) do
    local window = window_named(claim.window)
    if granted == 1 then add(window, claim.expiry, claim.amount) end
    levels[i] = {window.total, window.first}
  end
  return {granted, levels}
end
