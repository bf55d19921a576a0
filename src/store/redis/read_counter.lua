-- Returns Redis's time, the time until the last slice of the counter at KEYS[1] expires, and that counter or nil.
-- All times are microseconds. See admit.lua for the counter's format.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local encoded = redis.call('GET', KEYS[1])
local slices = encoded and cmsgpack.unpack(encoded) or {}
local last_expiry = now
for i = 1, #slices, 3 do last_expiry = math.max(last_expiry, slices[i + 1]) end
return {now, last_expiry - now, encoded}
