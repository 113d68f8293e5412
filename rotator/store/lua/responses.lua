-- Keeps an encrypted response or, given no content, deletes one. Times are in seconds, and sizes in bytes.
-- The keys under the prefix are:
--   text:<name>   one response
--   used:<owner>  a sorted set of one client's responses, scored by the time of last use
--   sizes         a hash of each response's size
--   owners        a sorted set of the clients, scored by the total size of their responses
local prefix, owner, name, content = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local capacity, now, kept_seconds, overhead = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
local sizes, owners = prefix .. 'sizes', prefix .. 'owners'

local function remove(whose, which)
  local size = tonumber(redis.call('HGET', sizes, which)) or 0
  redis.call('DEL', prefix .. 'text:' .. which)
  redis.call('HDEL', sizes, which)
  redis.call('ZREM', prefix .. 'used:' .. whose, which)
  redis.call('ZINCRBY', owners, -size, whose)
  if redis.call('EXISTS', prefix .. 'used:' .. whose) == 0 then redis.call('ZREM', owners, whose) end
end

-- Returns the size of all responses, and the client that holds the most.
local function totals()
  local scored, total = redis.call('ZRANGE', owners, 0, -1, 'WITHSCORES'), 0
  for i = 2, #scored, 2 do total = total + tonumber(scored[i]) end
  return total, scored[#scored - 1]
end

remove(owner, name)
if content == '' then return end

for _, old in ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'used:' .. owner, 0, now - kept_seconds, 'LIMIT', 0, 100)) do
  remove(owner, old)
end
redis.call('SET', prefix .. 'text:' .. name, content, 'EX', kept_seconds)
redis.call('HSET', sizes, name, #content + overhead)
redis.call('ZADD', prefix .. 'used:' .. owner, now, name)
redis.call('ZINCRBY', owners, #content + overhead, owner)

local total, largest = totals()
while total > capacity do
  remove(largest, redis.call('ZRANGE', prefix .. 'used:' .. largest, 0, 0)[1] or '')
  total, largest = totals()
end
for _, key in ipairs({sizes, owners, prefix .. 'used:' .. owner}) do redis.call('EXPIRE', key, 2 * kept_seconds) end
