-- Counts spending and reservations in the windows of declared limits; counters.py has the same arithmetic.
-- A window is a hash of buckets (expiry: amount), with their `total`, and the `next` and `last` expiries.
-- Its reservations are another hash, with a JSON array for each process: amount, forfeit, expiry, and when it lapses.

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

local windows = {} -- a cache by name, so that each is read once however many calls use it

local function window_named(name)
  if not windows[name] then
    local key = prefix .. 'window:' .. name
    local head = redis.call('HMGET', key, 'total', 'next')
    local total, first = tonumber(head[1]) or 0, tonumber(head[2]) or 0
    if first ~= 0 and first <= now then total, first = recount(key) end
    windows[name] = {key = key, holdings_key = prefix .. 'reserved:' .. name, total = total, first = first}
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
    if expiry > (tonumber(redis.call('HGET', window.key, 'last')) or 0) then
      redis.call('HSET', window.key, 'last', whole(expiry))
      keep_until(window.key, expiry + 120)
    end
  end
end

-- Raises a bucket to at least `floor`. Returns true if it held less and has not expired.
local function raise_to(window, expiry, floor)
  local missing = floor - (tonumber(redis.call('HGET', window.key, whole(expiry))) or 0)
  if missing > 0 then add(window, expiry, missing) end
  return missing > 0 and expiry > now
end

local restored = 0

local function restore(window, expiry, floor)
  if floor > 0 and raise_to(window, expiry, floor) then restored = restored + 1 end
end

-- Reads the window's reservations, once. Another process's that has lapsed is deleted, and its forfeit is spent.
local function read_holdings(window)
  if window.own then return end
  window.own, window.elsewhere = {0, 0}, 0
  local fields = redis.call('HGETALL', window.holdings_key)
  for i = 1, #fields, 2 do
    local holding = cjson.decode(fields[i + 1])
    if fields[i] == batch.writer then
      window.own = holding
    elseif holding[4] <= now then
      add(window, holding[3], holding[2])
      redis.call('HDEL', window.holdings_key, fields[i])
    else
      window.elsewhere = window.elsewhere + holding[1]
    end
  end
end

-- Sets the total that the batch's process has reserved in the window.
local function hold(window, amount, forfeit, expiry)
  read_holdings(window)
  window.own = {amount, forfeit}
  if amount == 0 then
    redis.call('HDEL', window.holdings_key, batch.writer)
    return
  end
  local fields = {whole(amount), whole(forfeit), whole(expiry), whole(now + batch.reservation_seconds)}
  redis.call('HSET', window.holdings_key, batch.writer, '[' .. table.concat(fields, ',') .. ']')
  keep_until(window.holdings_key, expiry + 120)
end

-- Grants all of a call's reservations or none. Returns 1 or 0 for that, and the level of each reservation's window.
local function decide(asked)
  local granted, levels = 1, {}
  for _, one in ipairs(asked) do
    local window, taken = window_named(one.window), 0
    if one.forfeit then
      restore(window, one.expiry, one.known)
      read_holdings(window)
      taken = window.own[1] + window.elsewhere
    elseif window.first == 0 then
      restore(window, one.expiry, one.known)
    end
    if one.amount > 0 and window.total + taken + one.amount > one.limit then granted = 0 end
  end
  for i, one in ipairs(asked) do
    local window = window_named(one.window)
    if granted == 1 and one.forfeit and one.amount > 0 then
      hold(window, window.own[1] + one.amount, window.own[2] + one.forfeit, one.expiry)
    elseif granted == 1 then
      add(window, one.expiry, one.amount)
    end
    levels[i] = {window.total, window.first, window.elsewhere or 0}
  end
  return {granted, levels}
end
