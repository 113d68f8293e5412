-- Applies the batch, unless it is a repeat, and returns its result.
local entries, expiries = prefix .. 'facts', prefix .. 'facts:expiry'
local news, news_count = prefix .. 'news', prefix .. 'news:count'

local function forget(name)
  redis.call('HDEL', entries, name)
  redis.call('ZREM', expiries, name)
end

local function outranks_stored(entry)
  local stored = redis.call('HGET', entries, entry.name)
  if not stored then return true end
  local readable, outranks = pcall(function() return cjson.decode(stored).rank < entry.rank end)
  return outranks or not readable
end

local function keep_entries()
  for _, entry in ipairs(batch.entries) do
    if outranks_stored(entry) then
      if entry.expires > now then
        redis.call('HSET', entries, entry.name, entry.text)
        redis.call('ZADD', expiries, whole(entry.expires + 1), entry.name)
      end
      redis.call('RPUSH', news, entry.text)
      redis.call('INCR', news_count)
      redis.pcall('PUBLISH', batch.channel, entry.text) -- this user may have no right to the channel
    end
  end
  if #batch.entries > 0 then
    redis.call('LTRIM', news, whole(-batch.most_news), -1)
    for _, name in ipairs(redis.call('ZRANGEBYSCORE', expiries, 0, whole(now), 'LIMIT', 0, 500)) do forget(name) end
  end
end

local function apply()
  sweep_kept()
  keep_entries()
  for _, row in ipairs(batch.usage) do add_usage(row) end
  if #batch.history > 0 and not is_full then add_history() end
  for reference, key in pairs(batch.owners) do
    redis.call('SET', prefix .. 'owner:' .. reference, key, 'EX', whole(batch.owner_seconds))
  end
  for _, spent in ipairs(batch.spent) do add(window_named(spent.window), spent.expiry, spent.amount) end
  for _, floor in ipairs(batch.earlier) do raise_to(window_named(floor.window), floor.expiry, floor.amount) end
  for _, floor in ipairs(batch.floors) do restore(window_named(floor.window), floor.expiry, floor.amount) end
  for _, reserved in ipairs(batch.reserved) do
    hold(window_named(reserved.window), reserved.amount, reserved.forfeit, reserved.expiry)
  end
  local decisions = {}
  for i, claims in ipairs(batch.calls) do decisions[i] = rule(claims) end
  return decisions
end

-- Expiries without their entries mean that Redis has evicted those. A new epoch has every process put them back.
if redis.call('EXISTS', entries) == 0 and redis.call('DEL', expiries) == 1 then redis.call('DEL', prefix .. 'epoch') end

local decisions = {}
local receipt = prefix .. 'receipt:' .. batch.writer
if batch.serial > (tonumber(redis.call('GET', receipt)) or 0) then
  redis.call('SET', receipt, whole(batch.serial), 'EX', whole(batch.receipt_seconds))
  decisions = apply()
end

local position = redis.call('MGET', prefix .. 'epoch', news_count)
local epoch, told = position[1], tonumber(position[2]) or 0
if not epoch then
  epoch = batch.writer .. whole(now * 1000000)
  redis.call('SET', prefix .. 'epoch', epoch)
end
local unread = {}
if epoch == batch.epoch and told > batch.told then
  unread = redis.call('LRANGE', news, whole(batch.told - told), -1)
end
return {string.format('%.6f', now), epoch, told, unread, decisions, restored, is_full and 1 or 0}
