-- ARGV[2]: one replica's changes. Sending them again after a timeout counts nothing twice.
-- Returns the time, and a token that changes whenever Redis has lost its data.
local changes = cjson.decode(ARGV[2])
local facts, expiries = prefix .. 'facts', prefix .. 'facts:expiry'

local function forget(name)
  redis.call('HDEL', facts, name)
  redis.call('ZREM', expiries, name)
end

local function apply()
  for _, name in ipairs(changes.dropped) do forget(name) end
  for _, text in ipairs(changes.facts) do
    local fact = cjson.decode(text)
    local old = redis.call('HGET', facts, fact.name)
    if not old or cjson.decode(old).rank < fact.rank then
      if fact.expires > now then
        redis.call('HSET', facts, fact.name, text)
        redis.call('ZADD', expiries, whole(fact.expires + 1), fact.name)
      end
      redis.call('PUBLISH', changes.channel, text)
    end
  end
  for _, spent in ipairs(changes.spent) do -- [window, expiry, amount, known]
    local key = prefix .. 'window:' .. spent[1]
    local _, first = read_window(key)
    local amount = first == 0 and math.max(spent[3], spent[4], 0) or spent[3]
    if spent[2] > now then add_to_window(key, first, spent[2], amount) end
  end
  for _, row in ipairs(changes.usage) do -- [day, client, model, counts]
    local key, name = prefix .. 'usage:' .. whole(row[1]), row[2] .. '|' .. row[3]
    if redis.call('HEXISTS', key, '1|' .. name) == 0 and redis.call('HLEN', key) >= 4 * changes.most_rows then
      name = row[2] .. '|other'
    end
    for column, amount in ipairs(row[4]) do
      redis.call('HINCRBY', key, whole(column) .. '|' .. name, whole(amount))
    end
    redis.call('EXPIREAT', key, whole((row[1] + changes.usage_days) * 86400))
  end
  for _, owner in ipairs(changes.owners) do -- [reference, key]
    redis.call('SET', prefix .. 'owner:' .. owner[1], owner[2], 'EX', whole(changes.owner_seconds))
  end
end

local receipt = prefix .. 'receipt:' .. changes.writer
if changes.serial > (tonumber(redis.call('GET', receipt)) or 0) then
  apply()
  redis.call('SET', receipt, whole(changes.serial), 'EX', 3600)
end
for _, name in ipairs(redis.call('ZRANGEBYSCORE', expiries, 0, time[1], 'LIMIT', 0, 500)) do forget(name) end
redis.call('SET', prefix .. 'epoch', changes.writer .. time[1] .. time[2], 'NX')
return {time[1], time[2], redis.call('GET', prefix .. 'epoch')}
