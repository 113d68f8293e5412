-- Applies the batch, unless it is a repeat, and returns its result.
local entries, expiries = prefix .. 'facts', prefix .. 'facts:expiry'
local feed, feed_count = prefix .. 'news', prefix .. 'news:count' -- the change feed, and how many entries it has had

local function forget(name)
  redis.call('HDEL', entries, name)
  redis.call('ZREM', expiries, name)
end

local function is_newer_than_stored(entry)
  local stored = redis.call('HGET', entries, entry.name)
  if not stored then return true end
  local readable, is_newer = pcall(function() return cjson.decode(stored).rank < entry.rank end)
  return is_newer or not readable
end

local function keep_entries()
  for _, entry in ipairs(batch.entries) do
    if is_newer_than_stored(entry) then
      if entry.expires > now then
        redis.call('HSET', entries, entry.name, entry.text)
        redis.call('ZADD', expiries, whole(entry.expires + 1), entry.name)
      end
      redis.call('RPUSH', feed, entry.text)
      redis.call('INCR', feed_count)
      redis.pcall('PUBLISH', batch.channel, entry.text) -- the ACL may forbid the channel
    end
  end
  if #batch.entries > 0 then
    redis.call('LTRIM', feed, whole(-batch.most_news), -1)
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
  for i, reservations in ipairs(batch.calls) do decisions[i] = decide(reservations) end
  return decisions
end

-- If the expiries exist but the entries do not, Redis has evicted the entries. Deleting the epoch starts a new one,
-- which makes every process write its entries back.
if redis.call('EXISTS', entries) == 0 and redis.call('DEL', expiries) == 1 then redis.call('DEL', prefix .. 'epoch') end

local decisions = {}
local receipt = prefix .. 'receipt:' .. batch.writer -- holds the last serial that was applied
if batch.serial > (tonumber(redis.call('GET', receipt)) or 0) then
  redis.call('SET', receipt, whole(batch.serial), 'EX', whole(batch.receipt_seconds))
  decisions = apply()
end

local position = redis.call('MGET', prefix .. 'epoch', feed_count)
local epoch, told = position[1], tonumber(position[2]) or 0
if not epoch then
  epoch = batch.writer .. whole(now * 1000000)
  redis.call('SET', prefix .. 'epoch', epoch)
end
local unread = {}
if epoch == batch.epoch and told > batch.told then
  unread = redis.call('LRANGE', feed, whole(batch.told - told), -1)
end
return {string.format('%.6f', now), epoch, told, unread, decisions, restored, is_full and 1 or 0}
