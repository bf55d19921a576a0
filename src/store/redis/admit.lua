-- Counts one call against all limits, or against none. This is the algorithm of ../counter.rs on Redis's clock.
-- KEYS[1] holds a MessagePack list with (window, expiry, call_count) for each slice.
-- ARGV holds (window, max_calls) for each limit. All times are microseconds.
-- Returns 0 if the call is admitted, and otherwise the time until it would be.
local SLICES_PER_WINDOW = 10
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

-- Load the slices, and remove the expired ones in place.
local encoded = redis.call('GET', KEYS[1])
local slices = encoded and cmsgpack.unpack(encoded) or {}
local length, last_expiry, has_future_calls = 0, now, false
for i = 1, #slices, 3 do
  local window, expiry, call_count = slices[i], slices[i + 1], slices[i + 2]
  -- Calls later than now are moved to now. Otherwise a backward clock step of an hour would refuse callers for an hour.
  if expiry > now + window then expiry, has_future_calls = now + window, true end
  if expiry > now then
    slices[length + 1], slices[length + 2], slices[length + 3] = window, expiry, call_count
    length = length + 3
    if expiry > last_expiry then last_expiry = expiry end
  end
end
for i = #slices, length + 1, -1 do slices[i] = nil end

-- For each limit, subtract calls from the newest slice backwards. The slice that exhausts the limit must expire first.
local retry_after = 0
for argument = 1, #ARGV, 2 do
  local window, remaining_calls = tonumber(ARGV[argument]), tonumber(ARGV[argument + 1])
  local retry_time = now + window
  for i = length - 2, 1, -3 do
    if remaining_calls <= 0 then break end
    if slices[i] == window then remaining_calls, retry_time = remaining_calls - slices[i + 2], slices[i + 1] end
  end
  if remaining_calls <= 0 and retry_time - now > retry_after then retry_after = retry_time - now end
end

-- Add the call to the newest slice of each window, or start a new slice.
if retry_after == 0 then
  for argument = 1, #ARGV, 2 do
    local window = tonumber(ARGV[argument])
    local expiry = now + window
    local newest = length - 2
    while newest > 0 and slices[newest] ~= window do newest = newest - 3 end
    if newest > 0 and slices[newest + 1] >= expiry - math.fmod(expiry, math.ceil(window / SLICES_PER_WINDOW)) then
      slices[newest + 1], slices[newest + 2] = expiry, slices[newest + 2] + 1
    else
      slices[length + 1], slices[length + 2], slices[length + 3] = window, expiry, 1
      length = length + 3
    end
    if expiry > last_expiry then last_expiry = expiry end
  end
end

if retry_after == 0 or has_future_calls then
  -- Redis expires keys with millisecond precision, so a second is added to keep the key longer than its last slice.
  redis.call('SET', KEYS[1], cmsgpack.pack(slices), 'PX', string.format('%d', (last_expiry - now) / 1000 + 1000))
end
return retry_after
