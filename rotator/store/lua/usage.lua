-- Writes usage and the request history; redis_usage.py says how usage is laid out.

local function field_of(row)
  return row.client .. '|' .. row.key .. '|' .. row.model
end

-- Returns the row's totals so far. If the day has too many rows, it first changes the row's key, and then its model,
-- to `other`, as row_with_room in usage/totals.py does.
local function find_room(hash, row)
  local held = redis.call('HGET', hash, field_of(row))
  if held then return cjson.decode(held) end
  local rows = redis.call('HLEN', hash)
  if rows < batch.most_rows then return {} end
  row.key = batch.other
  held = redis.call('HGET', hash, field_of(row))
  if not held and rows >= 2 * batch.most_rows then
    row.model = batch.other
    held = redis.call('HGET', hash, field_of(row))
  end
  return cjson.decode(held or '[]')
end

local function add_usage(row)
  local by_key = prefix .. 'totals:v2:' .. whole(row.day)
  local totals = find_room(by_key, row)
  for column, amount in ipairs(row.totals) do totals[column] = whole((totals[column] or 0) + amount) end
  redis.call('HSET', by_key, field_of(row), '[' .. table.concat(totals, ',') .. ']')
  keep_until(by_key, (row.day + batch.usage_days) * 86400)
end

-- Appends the batch's segments to the history, and trims it. Each segment is a key that expires by itself,
-- and a sorted set holds their numbers.
local function add_history()
  local index = prefix .. 'history:v1'
  local last = tonumber(redis.call('ZREVRANGE', index, 0, 0)[1]) or 0
  for i, segment in ipairs(batch.history) do
    last = last + segment.size
    local life = math.ceil(segment.ended + batch.history_seconds - now)
    if life > 0 then redis.call('SET', index .. ':' .. whole(last), ARGV[2 + i], 'EX', whole(life)) end
    redis.call('ZADD', index, whole(last), whole(last))
  end
  local past = whole(last - batch.history_requests)
  for _, number in ipairs(redis.call('ZRANGEBYSCORE', index, 0, past)) do redis.call('DEL', index .. ':' .. number) end
  redis.call('ZREMRANGEBYSCORE', index, 0, past)
  redis.call('EXPIRE', index, whole(math.ceil(batch.history_seconds)))
end

