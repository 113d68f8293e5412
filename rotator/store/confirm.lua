-- ARGV[2]: calls, each a list of debits [window, limit, amount, expiry, known]. A call gets all of
-- its debits or none. `known` is the day's count as the replica last saw it, in case Redis lost it.
-- Returns for each call: 1 or 0, then for each debit the window's total and first expiry.
local answers = {}
for c, debits in ipairs(cjson.decode(ARGV[2])) do
  local answer = {1}
  for d, debit in ipairs(debits) do
    local key = prefix .. 'window:' .. debit[1]
    local total, first = read_window(key)
    if first == 0 and debit[5] > 0 then
      add_to_window(key, first, debit[4], debit[5])
      total, first = debit[5], debit[4]
    end
    if total + debit[3] > debit[2] then answer[1] = 0 end
    answer[2 * d], answer[2 * d + 1] = total, first
  end
  if answer[1] == 1 then
    for d, debit in ipairs(debits) do
      add_to_window(prefix .. 'window:' .. debit[1], answer[2 * d + 1], debit[4], debit[3])
      answer[2 * d] = answer[2 * d] + debit[3]
    end
  end
  answers[c] = answer
end
return cjson.encode(answers)
